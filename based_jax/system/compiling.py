"""Compiling once what a program calls many times."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from pallas_kernels.core.dispatch import target_chip

# Nothing is fused into a call, and XLA copies what one updates. A few calls do not repay that.
FEWEST_SHARED = 4


def shared(function: Callable[..., Any], calls: int) -> Callable[..., Any]:
    """`function`, for a program being traced that calls it about `calls` times with equal shapes.

    It is traced once. On a single CPU device it is optimised once too; elsewhere XLA inlines each
    call, so that it can overlap one layer's collectives with another's arithmetic.
    """
    options: dict[str, Any] = {}
    alone = target_chip().family == "cpu" and jax.sharding.get_abstract_mesh().size <= 1
    if calls >= FEWEST_SHARED and alone and hasattr(jax, "Inline"):
        options["inline"] = jax.Inline.XLA_LATE
    # A new function, so that no trace outlives the program, its axis rules or its back ends.
    return jax.jit(functools.partial(function), **options)
