"""Each variant of an operation that the diagnosis checks and times."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.core.dispatch import Operation
from pallas_kernels.linear.api import LINEAR, linear_attention
from pallas_kernels.selective.api import SELECTIVE, selective_scan
from pallas_kernels.taylor.api import TAYLOR, taylor_attention
from pallas_kernels.window.api import WINDOW, init_window_state, window_attention

HEADS, FEATURE_DIM, WINDOW_KEYS, STATE_DIM = 16, 16, 64, 16


class Subject(NamedTuple):
    """One variant, at one head width and in one type.

    Attributes:
        args, case: what `operation.choose` takes.
        inputs: draws the arrays for a batch size and a length.
        call: the output for those arrays and an `implementation`.
        urgent: whether BASED needs it, so that it goes first when time is short.
    """

    operation: Operation
    args: tuple
    case: tuple
    inputs: Callable[[int, int], tuple]
    call: Callable[..., jax.Array]
    urgent: bool = False


def _taylor(width: int, dtype: str, *, precise: bool = False, gated: bool = False) -> Subject:
    def inputs(*size: int) -> tuple:
        q, v = (_normal((*size, HEADS, n), dtype) for n in (FEATURE_DIM, width))
        return q, q, v, _log_decay(size) if gated else None

    def call(q: Any, k: Any, v: Any, log_decay: Any, **options: Any) -> jax.Array:
        return taylor_attention(q, k, v, log_decay=log_decay, precise=precise, **options)[0]

    args = _token(FEATURE_DIM, dtype), _token(width, dtype), gated, precise
    case = FEATURE_DIM, width, dtype, precise, gated
    return Subject(TAYLOR, args, case, inputs, call, urgent=not (precise or gated))


def _window(width: int, dtype: str, *, plain: bool) -> Subject:
    def inputs(*size: int) -> tuple:
        return (_normal((*size, HEADS, width), dtype),) * 3

    def call(q: Any, k: Any, v: Any, **options: Any) -> jax.Array:
        if not plain:
            empty = init_window_state(len(q), HEADS, width, window=WINDOW_KEYS, dtype=dtype)
            options["state"] = empty
        return window_attention(q, k, v, window=WINDOW_KEYS, **options)[0]

    args = *[_token(width, dtype)] * 3, plain
    return Subject(WINDOW, args, (width, width, dtype, plain), inputs, call, urgent=True)


def _linear(width: int, dtype: str, *, delta: bool) -> Subject:
    key_dim = 64 if width <= 64 else 128

    def inputs(*size: int) -> tuple:
        q, v = (_normal((*size, HEADS, n), dtype) for n in (key_dim, width))
        log_decay = _log_decay(size)
        return q, q / key_dim**0.5, v, log_decay, jnp.exp(log_decay) / 2 if delta else None

    def call(q: Any, k: Any, v: Any, log_decay: Any, strength: Any, **options: Any) -> jax.Array:
        return linear_attention(q, k, v, log_decay=log_decay, strength=strength, **options)[0]

    args = _token(key_dim, dtype), _token(width, dtype), False
    return Subject(LINEAR, args, (key_dim, width, dtype, delta), inputs, call)


def _selective(width: int, dtype: str) -> Subject:
    """With as many channels as the heads of the others have together."""
    channels = HEADS * width

    def inputs(*size: int) -> tuple:
        u, b = (_normal((*size, n), dtype) for n in (channels, STATE_DIM))
        return u, jnp.abs(u) / 100, -jnp.ones((STATE_DIM, channels)), b, b

    def call(*arrays: Any, **options: Any) -> jax.Array:
        return selective_scan(*arrays, **options)[0]

    u, _, a, *_ = jax.eval_shape(lambda: inputs(1, 1))
    return Subject(SELECTIVE, (u, a), (STATE_DIM, dtype), inputs, call)


def _normal(shape: tuple[int, ...], dtype: str) -> jax.Array:
    return jax.random.normal(jax.random.key(0), shape, dtype)


def _log_decay(size: tuple[int, ...]) -> jax.Array:
    return -jnp.abs(_normal((*size, HEADS), "float32")) / 20


def _token(width: int, dtype: str) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((1, 1, HEADS, width), dtype)


SUBJECTS: dict[str, Callable[[int, str], Subject]] = {
    "taylor": _taylor,
    "window": functools.partial(_window, plain=True),
    "window with state": functools.partial(_window, plain=False),
    "precise taylor": functools.partial(_taylor, precise=True),
    "gated taylor": functools.partial(_taylor, gated=True),
    "delta rule": functools.partial(_linear, delta=True),
    "linear": functools.partial(_linear, delta=False),
    "selective scan": _selective,
}
