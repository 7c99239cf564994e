"""The calls of Taylor attention that the static reports compile."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.kernel_report.programs import Program, both_passes
from pallas_kernels.taylor import api

BATCH = HEADS = 16
LENGTH = 16_384


def programs(
    backend: str,
    value_dim: int,
    *,
    state: bool = True,
    documents: bool = True,
    decay: bool = False,
    gate: bool = False,
    dim: int = 16,
    dtype: str = "bfloat16",
    precise: bool = False,
) -> list[Program]:
    """Both passes and, given a state, one step of decoding."""
    attend = functools.partial(_attend, backend, precise)
    empty = jax.eval_shape(lambda: api.init_taylor_state(BATCH, HEADS, dim, value_dim))
    log_decay = jax.ShapeDtypeStruct((HEADS,), jnp.float32) if decay else None

    def arguments(length: int) -> tuple:
        q, v = (jax.ShapeDtypeStruct((BATCH, length, HEADS, n), dtype) for n in (dim, value_dim))
        ids = jax.ShapeDtypeStruct((BATCH, length), jnp.int32) if documents else None
        forget = jax.ShapeDtypeStruct((BATCH, length, HEADS), jnp.float32) if gate else None
        return q, q, v, empty.moments if state else None, forget, ids, log_decay

    training = both_passes(attend, arguments(LENGTH), fixed=2)
    return [training, (attend, arguments(1))] if state else [training]


def _attend(backend: str, precise: bool, *inputs: Any) -> Any:
    *arrays, gate, documents, log_decay = inputs
    return api.run(api.TAYLOR.load(backend), *arrays, documents, log_decay, gate, precise=precise)
