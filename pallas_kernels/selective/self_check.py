"""The small problem that a back end of the selective scan must solve before `auto` trusts it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.core import comparison
from pallas_kernels.selective.api import SelectiveState, selective_scan

BATCH = 3
# More than one block of any kernel. Each group of channels is judged apart, as a head would be.
GROUPS, GROUP = 24, 32


def find_failure(name: str, state_dim: int, dtype: str) -> str | None:
    """What the back end gets wrong, if anything."""
    return comparison.describe_failure(measure_errors(name, "xla", state_dim, dtype), dtype)


def measure_errors(
    name: str,
    trusted: str,
    state_dim: int,
    dtype: str,
    *,
    interpret: bool = False,
    length: int = comparison.LENGTH,
) -> comparison.Errors:
    """One back end's errors against another: in a plain call, after a state, and in decoding."""
    rng = np.random.default_rng(0)
    wide, narrow = (BATCH, length, GROUPS, GROUP), (BATCH, length, 1, state_dim)
    # With channels in the place of time, so that each stretch of them is judged apart.
    by_channel = GROUPS * GROUP, 1, state_dim
    tokens = {
        "u": rng.standard_normal(wide).astype(dtype),
        "step": (10 ** rng.uniform(-3, -0.5, wide)).astype(np.float32),
        "b": rng.standard_normal(narrow).astype(dtype),
        "c": rng.standard_normal(narrow).astype(dtype),
    }
    a = {"a": -(10 ** rng.uniform(-1, 1.5, (1, *by_channel))).astype(np.float32)}
    state = {"state": rng.standard_normal((BATCH, *by_channel)).astype(np.float32)}
    token = {key: x[:, :1] for key, x in tokens.items()}
    calls: dict[str, tuple] = {
        "a plain call": (tokens | a, {"segment_ids": None}),
        "a call with state": (
            tokens | a | state,
            {"segment_ids": comparison.sample_segments(length)},
        ),
        "decoding": (token | a | state, {"segment_ids": comparison.STEP_SEGMENTS}),
    }
    return comparison.compare_calls(_scan, calls, trusted, implementation=name, interpret=interpret)


def _scan(inputs: dict[str, Any], **options: Any) -> dict[str, jax.Array]:
    u, step, b, c = (jax.lax.collapse(inputs[key], 2) for key in ("u", "step", "b", "c"))
    state = None
    if "state" in inputs:
        state = SelectiveState(inputs["state"][:, :, 0].mT, jnp.ones(BATCH, jnp.int32))
    y, state = selective_scan(u, step, inputs["a"][0, :, 0].T, b, c, state=state, **options)
    out = {"out": y.reshape(inputs["u"].shape)}
    return out if state is None else out | {"the new state": state.states.mT[:, :, None]}
