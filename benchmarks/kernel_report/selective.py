"""The selective scan's kernels, as programs for the static reports."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.kernel_report.programs import Program, both_passes
from pallas_kernels.selective import api
from pallas_kernels.selective.reference import Tokens

BATCH, LENGTH = 16, 2048


def programs(
    backend: str, state_dim: int = 16, *, channels: int = 2048, dtype: str = "bfloat16"
) -> list[Program]:
    """Both passes, and one step of decoding."""

    def arguments(length: int) -> tuple:
        tokens = (channels, dtype), (channels, "float32"), *[(state_dim, dtype)] * 2, (1, "float32")
        return (
            *(jax.ShapeDtypeStruct((BATCH, length, n), kind) for n, kind in tokens),
            jax.ShapeDtypeStruct((state_dim, channels), jnp.float32),
            jax.ShapeDtypeStruct((BATCH, state_dim, channels), jnp.float32),
        )

    call = functools.partial(_scan, backend)
    return [both_passes(call, arguments(LENGTH)), (call, arguments(1))]


def _scan(backend: str, *inputs: Any) -> tuple:
    return api.run(api.SELECTIVE.load(backend), Tokens(*inputs[:5]), *inputs[5:])
