"""The calls of linear attention that the static reports compile."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.kernel_report.programs import Program, both_passes
from pallas_kernels.linear import api

BATCH, LENGTH, HEADS = 2, 16_384, 16


def programs(
    backend: str, key_dim: int, value_dim: int, *, delta: bool, dtype: str = "bfloat16"
) -> list[Program]:
    """Both passes, and one step of decoding."""

    def arguments(length: int) -> tuple:
        tokens = BATCH, length, HEADS
        q, v = (jax.ShapeDtypeStruct((*tokens, n), dtype) for n in (key_dim, value_dim))
        memory = jax.ShapeDtypeStruct((BATCH, HEADS, key_dim, value_dim), jnp.float32)
        gate = jax.ShapeDtypeStruct(tokens, jnp.float32)
        return q, q, v, memory, gate, gate if delta else None

    call = functools.partial(_attend, backend)
    return [both_passes(call, arguments(LENGTH)), (call, arguments(1))]


def _attend(backend: str, *inputs: Any) -> Any:
    return api.run(api.LINEAR.load(backend), *inputs)
