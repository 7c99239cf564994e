"""Products and features of a block of chunks, held as [chunks, rows, tokens]."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.core.tpu_tiles import CHUNK, PACKED_ROWS
from pallas_kernels.taylor.features import feature_count

DIM = 16
HALF = DIM // 2
FEATURES = feature_count(DIM)
SCALE = DIM**-0.5
"""A power of two, so scaling a query loses nothing."""


def append_row(x: jax.Array, row: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Puts `row` under `x`, and zeros under that to fill a register."""
    tail = _above_zeros(row, (len(x), PACKED_ROWS, CHUNK))
    return jnp.concatenate([x.astype(dtype), tail.astype(dtype)], axis=1)


def monomials(x: jax.Array, square_weight: float = 1.0) -> jax.Array:
    """Maps DIM rows to FEATURES rows, in the order of `features.monomials`.

    Given a scaled query and a `square_weight` of 1/2, the result includes the coefficients.
    """
    x = x.astype(jnp.float32)
    crosses = [x * _roll(x, -shift) for shift in range(1, HALF)]
    opposites = x[:, :HALF] * x[:, HALF:]
    constant = _above_zeros(1.0, opposites.shape)
    return jnp.concatenate([x, x * x * square_weight, *crosses, opposites, constant], axis=1)


def monomials_vjp(x: jax.Array, cotangent: jax.Array, square_weight: float = 1.0) -> jax.Array:
    """The gradient of `x`, given that of `monomials(x, square_weight)`."""
    x = x.astype(jnp.float32)
    linear, squares, *crosses, last = (cotangent[:, i : i + DIM] for i in range(0, FEATURES, DIM))
    dx = linear + squares * x * (2 * square_weight)
    for shift, cross in enumerate(crosses, start=1):
        dx += cross * _roll(x, -shift) + _roll(cross * x, shift)
    opposites = last[:, :HALF]
    return dx + jnp.concatenate([opposites * x[:, HALF:], opposites * x[:, :HALF]], axis=1)


def _roll(x: jax.Array, shift: int) -> jax.Array:
    return pltpu.roll(x, shift % DIM, axis=1)


def _above_zeros(row: jax.Array | float, shape: tuple[int, ...]) -> jax.Array:
    return jnp.where(lax.broadcasted_iota(jnp.int32, shape, 1) == 0, row, jnp.float32(0))
