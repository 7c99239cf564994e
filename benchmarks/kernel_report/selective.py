"""The selective scan's kernels, as programs for the static reports."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.selective import api
from pallas_kernels.selective.reference import Tokens

BATCH, LENGTH = 16, 2048


def programs(
    backend: str, state_dim: int = 16, *, channels: int = 2048, dtype: str = "bfloat16"
) -> list[tuple[Any, tuple]]:
    """Both passes, and one step of decoding: each a picklable function and its arguments."""

    def arguments(length: int) -> tuple:
        tokens = (channels, dtype), (channels, "float32"), *[(state_dim, dtype)] * 2, (1, "float32")
        return (
            *(jax.ShapeDtypeStruct((BATCH, length, n), kind) for n, kind in tokens),
            jax.ShapeDtypeStruct((state_dim, channels), jnp.float32),
            jax.ShapeDtypeStruct((BATCH, state_dim, channels), jnp.float32),
        )

    return [
        (functools.partial(_both_passes, backend), arguments(LENGTH)),
        (functools.partial(_scan, backend), arguments(1)),
    ]


def _scan(backend: str, *inputs: Any) -> tuple:
    return api.run(api.SELECTIVE.load(backend), Tokens(*inputs[:5]), *inputs[5:])


def _both_passes(backend: str, *inputs: Any) -> tuple:
    results, pull_back = jax.vjp(functools.partial(_scan, backend), *inputs)
    return results, pull_back(results)
