"""Products and features of one chunk, held as [rows, tokens]."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.taylor.features import feature_count

LANES = 128
PACKED_ROWS = 16
"""The rows of bfloat16 in one vector register."""

DIM = 16
HALF = DIM // 2
FEATURES = feature_count(DIM)
SCALE = DIM**-0.5
"""A power of two, so scaling a query loses nothing."""


def matmul(subscripts: str, a: jax.Array, b: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """An einsum of two matrices, which multiplies in `dtype` and sums in float32."""
    precision = lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT
    left, right = subscripts.partition("->")[0].split(",")
    (summed,) = set(left) & set(right)
    axes = ((left.index(summed),), (right.index(summed),)), ((), ())
    return lax.dot_general(a.astype(dtype), b.astype(dtype), axes, precision, jnp.float32)


def append_row(x: jax.Array, row: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Puts `row` [1, tokens] under `x`, and zeros under that to fill a register."""
    tail = jnp.where(_row_numbers(PACKED_ROWS) == 0, row, 0.0)
    return jnp.concatenate([x.astype(dtype), tail.astype(dtype)])


def monomials(x: jax.Array, square_weight: float = 1.0) -> jax.Array:
    """Maps [DIM, tokens] to [FEATURES, tokens], in the order of `features.monomials`.

    Given a scaled query and a `square_weight` of 1/2, the result includes the coefficients.
    """
    x = x.astype(jnp.float32)
    crosses = [x * _roll(x, -shift) for shift in range(1, HALF)]
    constant = jnp.where(_row_numbers(HALF) == 0, 1.0, 0.0)
    return jnp.concatenate([x, x * x * square_weight, *crosses, x[:HALF] * x[HALF:], constant])


def monomials_vjp(x: jax.Array, cotangent: jax.Array, square_weight: float = 1.0) -> jax.Array:
    """The gradient of `x`, given that of `monomials(x, square_weight)`."""
    x = x.astype(jnp.float32)
    linear, squares, *crosses, last = (cotangent[i : i + DIM] for i in range(0, FEATURES, DIM))
    dx = linear + squares * x * (2 * square_weight)
    for shift, cross in enumerate(crosses, start=1):
        dx += cross * _roll(x, -shift) + _roll(cross * x, shift)
    return dx + jnp.concatenate([last[:HALF] * x[HALF:], last[:HALF] * x[:HALF]])


def _roll(x: jax.Array, shift: int) -> jax.Array:
    return pltpu.roll(x, shift % DIM, axis=0)


def _row_numbers(rows: int) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, (rows, LANES), 0)
