"""The small problem that a back end must solve before `auto` trusts it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import comparison
from pallas_kernels.taylor.api import init_taylor_state, taylor_attention


def measure_error(
    name: str, trusted: str, dim: int, value_dim: int, dtype: str, *, interpret: bool = False
) -> float:
    """One back end's worst error against another, with state, documents, padding and decay."""
    batch, length, heads = 2, 300, 2
    shapes = [jax.ShapeDtypeStruct((batch, length, heads, n), dtype) for n in (dim, dim, value_dim)]
    ids = comparison.sample_segments(length)

    def run(name: str, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple:
        attend = functools.partial(taylor_attention, implementation=name, interpret=interpret)
        plain, _ = attend(q, k, v)
        state: Any = init_taylor_state(batch, heads, dim, value_dim)
        decay = jnp.array([-0.1, -0.001])
        first, state = attend(q, k, v, state=state, segment_ids=ids, numerator_log_decay=decay)
        token, state = attend(q[:, :1], k[:, :1], v[:, :1], state=state, numerator_log_decay=decay)
        return plain, first, token, state.moments

    candidate, oracle = (functools.partial(run, n) for n in (name, trusted))
    return comparison.worst_error(candidate, oracle, *comparison.random_like(shapes))


def find_failure(name: str, dim: int, value_dim: int, dtype: str) -> str | None:
    return comparison.describe_failure(measure_error(name, "xla", dim, value_dim, dtype), dtype)
