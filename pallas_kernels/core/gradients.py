"""Which function is differentiated in a kernel's place, and how far a fused one can be."""

from collections.abc import Callable
from typing import Any

import jax

from pallas_kernels.core.derivatives import with_backward
from pallas_kernels.errors import UserError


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


def first_gradient_only(kernel: Callable[..., Any], backend: str, inputs: int) -> Callable:
    """`kernel`, with a plain error for any derivative but one `grad` of its first `inputs`."""

    def refuse(*_: Any) -> Any:
        raise UserError(
            f"the {backend} back end has no forward-mode or second derivatives; "
            "set implementation to xla"
        )

    # A first derivative runs the forward pass. Only a second one differentiates it.
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(refuse)

    def forward(given: tuple, constants: tuple) -> tuple:
        return jax.vjp(lambda given: kernel(*given, *constants), identity(given))

    def value(given: tuple, constants: tuple) -> Any:
        return kernel(*given, *constants)

    guarded = with_backward(forward, lambda pull, dy: (*pull(dy), None), refuse, value)
    return lambda *args: guarded(args[:inputs], jax.lax.stop_gradient(args[inputs:]))
