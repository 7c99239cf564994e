"""Rotary positions."""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.errors import UserError


def rotate(
    x: jax.Array, position: jax.Array, rotary_dim: int | None = None, base: float = 10_000.0
) -> jax.Array:
    """Turns `x` [batch, time, heads, dim] by its `position` [batch, time].

    Coordinate p of a head turns with p + ⌈rotary_dim / 2⌉. By default the whole head turns.
    """
    rotary_dim = x.shape[-1] if rotary_dim is None else rotary_dim
    if x.ndim != 4 or not 0 <= rotary_dim + rotary_dim % 2 <= x.shape[-1]:
        raise UserError(
            f"cannot turn {rotary_dim} coordinates of {x.shape} in pairs; "
            "give [batch, time, heads, dim] and an even rotary_dim of at most dim"
        )
    angle = _angles(position[..., None, None], base ** (-np.arange(0, rotary_dim, 2) / rotary_dim))
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    a, b, rest = jnp.split(x, [angle.shape[-1], 2 * angle.shape[-1]], axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos, rest], axis=-1).astype(x.dtype)


def _angles(position: jax.Array, frequencies: np.ndarray) -> jax.Array:
    """position · frequencies modulo 2π, as exact far into a document as at its start.

    Counted in 2^-32 of a turn, an angle is an integer whose overflow drops the whole turns.
    """
    tick = 2 * np.pi / 2**32
    ticks, rest = np.divmod(frequencies, tick)
    whole = jnp.asarray(position, jnp.int32) * ticks.astype(np.int32)
    return whole * np.float32(tick) + position * rest.astype(np.float32)
