"""Gradients for kernels that only go forward."""

from collections.abc import Callable
from typing import Any

import jax


def with_gradient_of(plain: Callable[..., Any], kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Runs `kernel`, and differentiates `plain`, which computes the same from the same arrays.

    Decoding is seldom differentiated, so its kernels need no backward pass of their own.
    """
    fused = jax.custom_vjp(lambda *args: kernel(*args))
    fused.defvjp(
        lambda *args: (kernel(*args), args),
        lambda args, cotangent: jax.vjp(plain, *args)[1](cotangent),
    )
    return fused
