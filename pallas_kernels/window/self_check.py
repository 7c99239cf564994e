"""The small problem that a back end must solve before `auto` trusts it."""

import functools
from typing import Any

import jax

from pallas_kernels import comparison
from pallas_kernels.window.api import init_window_state, window_attention


def measure_error(
    name: str,
    trusted: str,
    dim: int,
    value_dim: int,
    dtype: str,
    plain: bool,
    *,
    interpret: bool = False,
) -> float:
    """One back end's worst error against another; unless `plain`, with state and documents."""
    batch, length, window = 2, 300, 64
    shapes = [
        jax.ShapeDtypeStruct((batch, length, *tail), dtype)
        for tail in ((2, dim), (1, dim), (1, value_dim))
    ]

    def run(name: str, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple:
        attend = functools.partial(window_attention, implementation=name, interpret=interpret)
        if plain:
            return attend(q, k, v, window=None), attend(q, k, v, window=window)
        state: Any = init_window_state(
            batch, 1, dim, window=window, value_dim=value_dim, dtype=dtype
        )
        ids = comparison.sample_segments(length)
        first, state = attend(q, k, v, window=window, state=state, segment_ids=ids)
        token, _ = attend(q[:, :1], k[:, :1], v[:, :1], window=window, state=state)
        return first, token

    candidate, oracle = (functools.partial(run, n) for n in (name, trusted))
    return comparison.worst_error(candidate, oracle, *comparison.random_like(shapes))


def find_failure(name: str, dim: int, value_dim: int, dtype: str, plain: bool) -> str | None:
    error = measure_error(name, "xla", dim, value_dim, dtype, plain)
    return comparison.describe_failure(error, dtype)
