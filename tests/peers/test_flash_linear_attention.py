"""Each rule of `linear_attention` beside flash-linear-attention's plain reference for it."""

import os
import runpy

import numpy as np
import pytest

from based_jax.model.weights import weights_of
from pallas_kernels.core.comparison import random_like
from tests.kernels.backends import assert_close, both_passes, normal
from tests.kernels.test_linear import in_pieces, sample
from tests.mixers import test_definitions as definitions
from tests.mixers.test_contracts import CONFIGS, WIDTH, build, call

pytestmark = pytest.mark.peers

# By gate and delta rule: the reference, and whether it takes heads before time.
REFERENCES = {
    (None, False): ("linear_attn", "naive_recurrent_linear_attn", False),
    ("head", False): ("simple_gla", "naive_recurrent_simple_gla", False),
    ("channel", False): ("gla", "naive_recurrent_gla", False),
    (None, True): ("delta_rule", "delta_rule_recurrence", True),
    ("head", True): ("gated_delta_rule", "naive_recurrent_gated_delta_rule", False),
    ("channel", True): ("kda", "naive_recurrent_kda", False),
}


def theirs(folder, name):
    """The package imports Triton, so it is kept off the path, where transformers would find it."""
    return runpy.run_path(f"{os.environ['FLA_ROOT']}/fla/ops/{folder}/naive.py")[name]


def one_row(*arrays):
    import torch

    return [torch.tensor(np.array(x))[None] for x in arrays]


def their_product(q, k, v, beta, decay):
    steps = k.shape[2]
    k, v, beta = (np.concatenate(np.swapaxes(np.array(x), 1, 2)) for x in (k, v, beta))
    rule = theirs("gated_delta_product", "naive_recurrent_gated_delta_product")
    tokens = one_row(q, k, v, np.log(decay[..., 0]), beta)
    return rule(*tokens, q.shape[-1] ** -0.5, num_householder=steps)[0][0].numpy()


def their_kimi(q, k, v, beta, decay):
    tokens = one_row(q, k[:, :, 0], v[:, :, 0], np.log(decay), beta[..., 0])
    return theirs("kda", "naive_recurrent_kda")(*tokens)[0][0].numpy()


def their_rebased(*qkv):
    out = theirs("rebased", "naive_parallel_rebased")(*(x.transpose(1, 2) for x in one_row(*qkv)))
    return out[0].transpose(0, 1).numpy()


@pytest.mark.parametrize(
    "name, rule",
    [
        ("negative_eigenvalues", their_product),
        ("delta_product", their_product),
        ("kimi_delta", their_kimi),
        ("rebased", their_rebased),
    ],
)
def test_a_mixer_with_their_rule_between_its_projections(name, rule):
    mixer, x = build(name), normal(0, (1, 70, WIDTH))[0]
    want = definitions.DEFINITIONS[name](weights_of(mixer), x[0], CONFIGS[name], rule)
    assert_close(call(mixer, x)[0][0], want, 1e-4)


@pytest.mark.parametrize("gate, delta", REFERENCES)
def test_outputs_state_and_gradients(gate, delta):
    import torch

    folder, name, heads_first = REFERENCES[gate, delta]
    reference = theirs(folder, name)
    inputs = sample("float32", gate, delta, batch=2, length=131, heads=2, dims=(16, 7))
    cotangents = random_like({"out": inputs["v"], "memory": inputs["memory"]})

    leaves = {key: torch.tensor(np.array(x), requires_grad=True) for key, x in inputs.items()}
    names = {"log_decay": "gk" if folder == "gla" else "g", "strength": "beta"}
    tokens = {names.get(key, key): x for key, x in leaves.items() if key != "memory"}
    tokens["q"] = tokens["q"] * 16**0.5  # Undoes their scaling.
    tokens = {key: x.transpose(1, 2) if heads_first else x for key, x in tokens.items()}
    out, memory = reference(**tokens, initial_state=leaves["memory"], output_final_state=True)
    want = {"out": out.transpose(1, 2) if heads_first else out, "memory": memory}
    sum((x * torch.tensor(np.array(cotangents[key]))).sum() for key, x in want.items()).backward()
    want |= {f"d_{key}": x.grad for key, x in leaves.items()}

    got = both_passes(in_pieces)(inputs, np.ones((2, 131), np.int32), cotangents)
    assert_close(got, {key: x.detach().numpy() for key, x in want.items()}, 1e-5)
