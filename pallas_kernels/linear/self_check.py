"""The small problem that a back end of linear attention must solve before `auto` trusts it."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_kernels.core import comparison
from pallas_kernels.linear.api import LinearState, linear_attention

BATCH, HEADS = 3, 2
# One head forgets within a chunk, and the other remembers across many.
LOG_DECAY = np.array([-0.2, -0.002])


def find_failure(name: str, key_dim: int, value_dim: int, dtype: str, delta: bool) -> str | None:
    """What the back end gets wrong, if anything."""
    errors = measure_errors(name, "xla", key_dim, value_dim, dtype, delta)
    return comparison.describe_failure(errors, dtype)


def measure_errors(
    name: str,
    trusted: str,
    key_dim: int,
    value_dim: int,
    dtype: str,
    delta: bool,
    *,
    interpret: bool = False,
    length: int = comparison.LENGTH,
) -> comparison.Errors:
    """One back end's errors against another, after a state and in decoding.

    A call without a state, gates or documents runs the same kernels on zeros.
    """
    rng = np.random.default_rng(0)
    shape = BATCH, length, HEADS
    q, k, v = (rng.standard_normal((*shape, n)) for n in (key_dim, key_dim, value_dim))
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    tokens = {"q": q.astype(dtype), "k": k.astype(dtype), "v": v.astype(dtype)}
    tokens["log_decay"] = (LOG_DECAY * rng.random(shape)).astype(np.float32)
    if delta:
        tokens["strength"] = rng.random(shape, np.float32)
    # With its channels in the place of time, so that each block of them is judged apart.
    memory = {"memory": rng.standard_normal((BATCH, key_dim, HEADS, value_dim), np.float32)}
    first = {key: x[:, :1] for key, x in tokens.items()}
    calls: dict[str, tuple] = {
        "a call with state": (tokens | memory, {"segment_ids": comparison.sample_segments(length)}),
        "decoding": (first | memory, {"segment_ids": comparison.STEP_SEGMENTS}),
    }
    return comparison.compare_calls(
        _attend, calls, trusted, implementation=name, interpret=interpret
    )


def _attend(inputs: dict[str, Any], **options: Any) -> dict[str, Any]:
    tokens = {key: x for key, x in inputs.items() if key != "memory"}
    state: Any = LinearState(inputs["memory"].swapaxes(1, 2), jnp.ones(BATCH, jnp.int32))
    out, state = linear_attention(**tokens, state=state, **options)
    return {"out": out, "the new memory": state.memory.swapaxes(1, 2)}
