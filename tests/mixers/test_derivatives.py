"""Forward mode and Hessian-vector products of mixers and models, against finite differences."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from based_jax import mixers
from tests.kernels.backends import assert_close, normal
from tests.kernels.test_derivatives import dot, forward_over_reverse, reverse_over_reverse
from tests.mixers.users import WIDTH, GatedRecurrenceConfig, build
from tests.model.small import CONFIG, small_model

IDS = np.array([[1, 1, 0, 1, 1, 2, 2, 2]])
STEP = 2e-3
CONFIGS = [
    GatedRecurrenceConfig(channels=4),
    mixers.TaylorConfig(heads=2, feature_dim=2, decay=True),
    mixers.WindowConfig(heads=2, window=3),
    mixers.AttentionConfig(heads=2, kv_heads=1),
    mixers.SparseConfig(heads=2, block=2, selected=2),
    mixers.GatedConvConfig(),
    mixers.SmallConvConfig(),
    mixers.LinearConfig(heads=2, feature_map="taylor", feature_dim=2),
    mixers.ScalarDecayConfig(heads=2, taps=2),
    mixers.GatedDeltaNetConfig(heads=2, taps=2),
    mixers.GatedTaylorConfig(heads=2, feature_dim=2),
    mixers.GLAConfig(heads=2, gate_rank=2),
    mixers.LogLinearConfig(heads=2, taps=2, levels=3),
    mixers.MambaConfig(state_dim=2),
    mixers.H3Config(state_dim=2),
    mixers.HyenaConfig(filter_length=8, filter_width=4),
]


def tier(config):
    """CI has a user's mixer and BASED's. `tests/kernels` checks the other operations apart."""
    usual = "GatedRecurrence", "Taylor", "Window", "GatedConv"
    is_usual = type(config).__name__.removesuffix("Config") in usual
    return pytest.mark.slow if is_usual else pytest.mark.exhaustive


def check(loss, x):
    rng = np.random.default_rng(1)
    v = jax.tree.map(lambda a: np.float32(0.1 * rng.standard_normal(a.shape)), x)
    gradient = jax.jit(jax.grad(loss))
    below, at, above = (
        jax.device_get(gradient(jax.tree.map(lambda a, b, s=s: np.asarray(a) + s * b, x, v)))
        for s in (-STEP, 0, STEP)
    )

    def flat(tree):
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])

    slope = jax.jit(lambda x: jax.jvp(loss, (x,), (v,))[1])(x)
    assert_close(slope, jax.jit(dot)(at, v), 1e-4)
    for order in forward_over_reverse, reverse_over_reverse:
        product = jax.jit(order, static_argnums=0)(loss, x, v)
        assert_close(flat(product), (flat(above) - flat(below)) / (2 * STEP), 5e-3)


@pytest.mark.parametrize(
    "config",
    [pytest.param(config, marks=tier(config)) for config in CONFIGS],
    ids=lambda config: type(config).__name__,
)
def test_a_mixer_with_a_state_and_documents(config):
    def loss(inputs):
        mixer, x = inputs
        _, state = mixer(x[:, :3], mixer.init_state(1, 8), segment_ids=IDS[:, :3])
        return jnp.sin(mixer(x[:, 3:], state, segment_ids=IDS[:, 3:])[0]).sum()

    check(loss, (build(config), *normal(0, (1, 8, WIDTH))))


@pytest.mark.exhaustive
def test_a_model_that_rematerialises():
    def loss(model):
        features, _ = model.hidden(IDS + 3, segment_ids=IDS, remat="matmuls", jit_blocks=True)
        return (jax.nn.logsumexp(model.logits(features), -1) * (IDS > 0)).sum()

    check(loss, small_model(dataclasses.replace(CONFIG, layers=("conv", "taylor", "window"))))
