"""What the static reports compile: each operation's two passes, and a step of decoding."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from pallas_kernels.linear import api as linear_api
from pallas_kernels.selective import api as selective_api
from pallas_kernels.selective.reference import Tokens
from pallas_kernels.taylor import api as taylor_api
from pallas_kernels.window import api as window_api

BATCH = HEADS = 16
LENGTH = 16_384

Program = tuple[Callable[..., Any], tuple]
"""A picklable function, and the shapes and types of its arguments."""


def taylor(
    backend: str,
    value_dim: int,
    *,
    state: bool = True,
    documents: bool = True,
    decay: bool = False,
    gate: bool = False,
    dim: int = 16,
    dtype: str = "bfloat16",
    batch: int = BATCH,
) -> list[Program]:
    """Without a state there is no step of decoding."""
    attend = functools.partial(_taylor, backend)
    empty = jax.eval_shape(lambda: taylor_api.init_taylor_state(batch, HEADS, dim, value_dim))
    log_decay = ShapeDtypeStruct((HEADS,), jnp.float32) if decay else None

    def arguments(length: int) -> tuple:
        q, v = (ShapeDtypeStruct((batch, length, HEADS, n), dtype) for n in (dim, value_dim))
        ids = ShapeDtypeStruct((batch, length), jnp.int32) if documents else None
        forget = ShapeDtypeStruct((batch, length, HEADS), jnp.float32) if gate else None
        return q, q, v, empty.moments if state else None, forget, ids, log_decay

    training = both_passes(attend, arguments(LENGTH), fixed=2)
    return [training, (attend, arguments(1))] if state else [training]


def window(
    backend: str,
    dim: int,
    keys: int | None,
    *,
    state: bool = True,
    documents: bool = True,
    dtype: str = "bfloat16",
    batch: int = BATCH,
) -> list[Program]:
    """Without a state there is no step of decoding."""
    kernels = window_api.WINDOW.load(backend)
    empty = functools.partial(window_api.init_window_state, window=keys, dtype=dtype)
    ring = jax.eval_shape(lambda: empty(batch, HEADS, dim, max_length=LENGTH)).ring
    seen = LENGTH + ring.slots if state else LENGTH
    token, q, k = (ShapeDtypeStruct((batch, n, HEADS, dim), dtype) for n in (1, LENGTH, seen))
    ids = ShapeDtypeStruct((batch, seen), jnp.int32) if documents else None
    training = both_passes(functools.partial(kernels.attend, window=keys), (q, k, k, ids), fixed=1)
    return [training, (kernels.decode, (token, ring))] if state else [training]


def linear(
    backend: str, key_dim: int, value_dim: int, *, delta: bool, dtype: str = "bfloat16"
) -> list[Program]:
    def arguments(length: int) -> tuple:
        tokens = 2, length, HEADS
        q, v = (ShapeDtypeStruct((*tokens, n), dtype) for n in (key_dim, value_dim))
        memory = ShapeDtypeStruct((2, HEADS, key_dim, value_dim), jnp.float32)
        gate = ShapeDtypeStruct(tokens, jnp.float32)
        return q, q, v, memory, gate, gate if delta else None

    attend = functools.partial(_linear, backend)
    return [both_passes(attend, arguments(LENGTH)), (attend, arguments(1))]


def selective(backend: str, state_dim: int = 16, channels: int = 2048) -> list[Program]:
    def arguments(length: int) -> tuple:
        u, b = (ShapeDtypeStruct((BATCH, length, n), jnp.bfloat16) for n in (channels, state_dim))
        step, last = (ShapeDtypeStruct((BATCH, length, n), jnp.float32) for n in (channels, 1))
        a = ShapeDtypeStruct((state_dim, channels), jnp.float32)
        return u, step, b, b, last, a, ShapeDtypeStruct((BATCH, *a.shape), jnp.float32)

    scan = functools.partial(_selective, backend)
    return [both_passes(scan, arguments(2048)), (scan, arguments(1))]


def at_training_size(operation: str, backend: str, batch: int = 8, length: int = 2048) -> Program:
    """Both passes of `taylor` or the `delta rule` as a user calls them, with the plan they get."""
    tokens = batch, length, HEADS
    if operation == "taylor":
        q, v = (ShapeDtypeStruct((*tokens, n), jnp.bfloat16) for n in (16, 64))
        return both_passes(functools.partial(_public_taylor, backend), (q, q, v))
    q, gate = ShapeDtypeStruct((*tokens, 128), jnp.bfloat16), ShapeDtypeStruct(tokens, jnp.float32)
    return both_passes(functools.partial(_public_delta_rule, backend), (q, q, q, gate, gate))


def _public_taylor(backend: str, *qkv: jax.Array) -> jax.Array:
    return taylor_api.taylor_attention(*qkv, implementation=backend)[0]


def _public_delta_rule(backend: str, *inputs: Any) -> jax.Array:
    *qkv, gate, strength = inputs
    options = {"log_decay": gate, "strength": strength, "implementation": backend}
    return linear_api.linear_attention(*qkv, **options)[0]


def both_passes(function: Callable[..., Any], arguments: tuple, fixed: int = 0) -> Program:
    """`function` with the gradients of all but its last `fixed` arguments."""
    return functools.partial(_pull_back, function, len(arguments) - fixed), arguments


def _pull_back(function: Callable[..., Any], count: int, *inputs: Any) -> Any:
    results, pull_back = jax.vjp(lambda *x: function(*x, *inputs[count:]), *inputs[:count])
    return results, pull_back(results)


def _taylor(backend: str, *inputs: Any) -> tuple:
    *arrays, gate, documents, log_decay = inputs
    gates = [] if gate is None else [gate]  # Hopper's kernels take none.
    return taylor_api.run(taylor_api.TAYLOR.load(backend), *arrays, documents, log_decay, *gates)


def _linear(backend: str, *inputs: Any) -> tuple:
    return linear_api.run(linear_api.LINEAR.load(backend), *inputs)


def _selective(backend: str, *inputs: Any) -> tuple:
    kernels = selective_api.SELECTIVE.load(backend)
    return selective_api.run(kernels, Tokens(*inputs[:5]), *inputs[5:])
