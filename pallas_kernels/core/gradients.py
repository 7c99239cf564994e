"""Which function is differentiated in a kernel's place."""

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


def with_derivatives_of(plain: Callable[..., Any], fast: Callable[..., Any]) -> Callable[..., Any]:
    """Runs `fast`, but `plain`, which computes the same, wherever it is differentiated."""
    function = jax.custom_jvp(lambda *args: fast(*args))
    function.defjvp(lambda args, tangents: jax.jvp(plain, args, tangents))
    return function


def sealed(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A forward pass whose loops `grad` leaves as written. It would hoist what they repeat."""
    return with_derivatives_of(forward, forward)
