"""The calls of linear attention that the static reports compile."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.linear import api

BATCH, LENGTH, HEADS = 2, 16_384, 16


def programs(
    backend: str, key_dim: int, value_dim: int, *, delta: bool, dtype: str = "bfloat16"
) -> list[tuple[Any, tuple]]:
    """Both passes, and one step of decoding: each a picklable function and its arguments."""

    def arguments(length: int) -> tuple:
        tokens = BATCH, length, HEADS
        q, v = (jax.ShapeDtypeStruct((*tokens, n), dtype) for n in (key_dim, value_dim))
        memory = jax.ShapeDtypeStruct((BATCH, HEADS, key_dim, value_dim), jnp.float32)
        gate = jax.ShapeDtypeStruct(tokens, jnp.float32)
        return q, q, v, memory, gate, gate if delta else None

    return [
        (functools.partial(_both_passes, backend), arguments(LENGTH)),
        (functools.partial(_attend, backend), arguments(1)),
    ]


def _attend(backend: str, *inputs: Any) -> Any:
    return api.run(api.LINEAR.load(backend), *inputs)


def _both_passes(backend: str, *inputs: Any) -> Any:
    results, pull_back = jax.vjp(functools.partial(_attend, backend), *inputs)
    return results, pull_back(results)
