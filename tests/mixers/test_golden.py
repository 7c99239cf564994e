"""The synthetic experiments' mixers against outputs of the authors' own."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

from based_jax import mixers
from based_jax.mixers.base import mixer_for
from based_jax.model.weights import variables_of
from tests.kernels.backends import in_pieces
from tests.mixers.test_contracts import call
from tests.pretrained.test_golden import GOLDEN

STORED = dict(np.load(GOLDEN / "mqar_mixers.npz"))


def layer(theirs, ours, weights):
    """A dense layer or a convolution, from PyTorch's layout."""
    bias = {f"{ours}.bias": weights[f"{theirs}.bias"]} if f"{theirs}.bias" in weights else {}
    matrix = weights[f"{theirs}.weight"]
    return {f"{ours}.kernel": matrix.reshape(len(matrix), -1).T, **bias}


def base_conv(w):
    return mixers.SmallConvConfig(), layer("projection", "gate", w) | layer("conv.conv", "conv", w)


def sliding(w):
    weights = layer("out_proj", "out", w)
    for index, name in enumerate(("query", "key", "value")):
        weights |= layer(
            "Wqkv", name, {k: np.split(x, 3)[index] for k, x in w.items() if "qkv" in k}
        )
    # Their window of 4 leaves out the current token.
    return mixers.WindowConfig(heads=1, window=5, rotary_fraction=0, bias=True), weights


def hyena(w):
    names = {"in_proj": "project", "out_proj": "out", "short_filter": "conv"}
    names |= {f"filter_fn.implicit_filter.{2 * i}": f"filter_layers.{i}" for i in range(3)}
    names["filter_fn.implicit_filter.6"] = "filter_out"
    weights = {k: x for theirs, ours in names.items() for k, x in layer(theirs, ours, w).items()}
    weights["skip"], weights["lags"] = w["filter_fn.bias"], w["filter_fn.pos_emb.z"][0]
    weights["frequency"] = w["filter_fn.implicit_filter.1.freq"][0]
    return mixers.HyenaConfig(filter_length=32, filter_width=16), weights


def h3(w):
    names = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "output_linear": "out"}
    weights = {k: x for theirs, ours in names.items() for k, x in layer(theirs, ours, w).items()}
    return mixers.H3Config(state_dim=6), weights | {
        "shift_input": w["ssm_k_kernel.kernel.B"],
        "shift_output": w["ssm_k_kernel.kernel.C"][0],
        "shift_skip": w["ssm_k_D"],
        "log_step": w["kernel.kernel.log_dt"],
        "log_damping": w["kernel.kernel.inv_A_real"],
        "frequency": w["kernel.kernel.A_imag"],
        "mode_input": w["kernel.kernel.B"],
        "mode_output": w["kernel.kernel.C"][0],
        "skip": w["D"],
    }


def filled(config, weights):
    mixer = nnx.eval_shape(lambda: mixer_for(config)(8, config, rngs=nnx.Rngs(0)))
    assert list(variables_of(mixer)) == sorted(weights)
    return jax.tree.unflatten(jax.tree.structure(mixer), [weights[n] for n in sorted(weights)])


@pytest.mark.parametrize("convert", [base_conv, sliding, hyena, h3])
def test_in_one_pass_and_token_by_token(convert):
    prefix = f"{convert.__name__}/"
    stored = {k.removeprefix(prefix): x for k, x in STORED.items() if k.startswith(prefix)}
    mixer, x = filled(*convert(stored)), STORED["x"]
    np.testing.assert_allclose(call(mixer, x)[0], stored["y"], atol=2e-4, rtol=0)
    y, _ = in_pieces(functools.partial(call, mixer), [x], range(1, 21), mixer.init_state(2, 21))
    np.testing.assert_allclose(y, stored["y"], atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "name", ["taylor", "pos_elu", "relu", "square", "identity", "cosformer", "performer"]
)
def test_feature_maps_give_the_authors_weights(name):
    config = mixers.LinearConfig(heads=1, feature_map=name, cosformer_length=21)
    mixer = nnx.eval_shape(lambda: mixers.LinearAttention(8, config, rngs=nnx.Rngs(0)))
    if name == "performer":
        mixer.directions.set_value(STORED["phi/performer_W"])
    got, want = mixer.features(STORED["x"][0], np.arange(21)[:, None]), STORED[f"phi/{name}"]
    assert got.shape[1] == mixer.feature_count
    # Taylor's symmetric features differ from the authors'; their products must not.
    np.testing.assert_allclose(got @ got.T, want @ want.T, rtol=1e-5, atol=1e-5)
