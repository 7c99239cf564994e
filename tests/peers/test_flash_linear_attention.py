"""Each rule of `linear_attention` beside flash-linear-attention's plain reference for it."""

import os
import runpy

import numpy as np
import pytest

from pallas_kernels.core.comparison import random_like
from tests.kernels.backends import assert_close, both_passes
from tests.kernels.test_linear import in_pieces, sample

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


@pytest.mark.parametrize("gate, delta", REFERENCES)
def test_outputs_state_and_gradients(gate, delta):
    import torch

    folder, name, heads_first = REFERENCES[gate, delta]
    # The package imports Triton, so it is kept off the path, where transformers would find it too.
    reference = runpy.run_path(f"{os.environ['FLA_ROOT']}/fla/ops/{folder}/naive.py")[name]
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
