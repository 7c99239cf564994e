"""The sums over earlier chunks, and the features that read and extend them.

    numerator    Σ coefficients ⊙ monomials(x) ⊗ y    [features, width]
    denominator  Σ coefficients ⊙ monomials(x)        [features]

Going forward x and y are keys and values; in reverse, queries and output cotangents.

A monomial is a product of two entries of x, which sit in different threads. Multiplying x by a
one-hot matrix brings them together: the tensor cores do the shuffling, exactly, and leave the
features in registers, laid out as the left operand of the next product.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pallas_kernels.taylor import features
from pallas_kernels.taylor.hopper import tiles
from pallas_kernels.taylor.hopper.chunk import Weights
from pallas_kernels.taylor.hopper.tiles import COLUMNS, DIM, ROWS, Ref, transposed

FEATURES = features.feature_count(DIM)
CONSTANT = features.monomial_count(DIM) - 1
"""The index of the feature that is always 1."""

BLOCK = 64
STARTS = range(0, FEATURES, BLOCK)
BLOCKS = [pl.ds(start, BLOCK) for start in STARTS]
"""Features as the rows of a product, which come 64 at a time."""
SPANS = [pl.ds(start, min(BLOCK, FEATURES - start)) for start in STARTS]
"""Features as columns, which need no padding."""
PADDED_FEATURES = len(BLOCKS) * BLOCK


def selectors() -> np.ndarray:
    """[2, PADDED_FEATURES, DIM]: picks each feature's left and right factor out of x.

    The left one carries the coefficients, which as powers of two are exact in bfloat16. A factor
    of 1 is picked as 0, and mended by `_with_ones`.
    """
    left, right = np.eye(DIM + 2, DIM)[np.stack(features.factors(DIM))]
    both = np.stack([left * features.coefficients(DIM)[:, None], right])
    return np.pad(both, ((0, 0), (0, PADDED_FEATURES - FEATURES), (0, 0)))


class Sums(NamedTuple):
    """The sums as a chunk finds them. Every x and y is [CHUNK, ·] in shared memory.

    Attributes:
        blocks: the numerator, in float32 registers.
        numerator: its bfloat16 copy in shared memory, where `wgmma` wants a right operand.
        denominator: float32, in shared memory.
        left, right: the `selectors`, in shared memory.
    """

    blocks: list[jax.Array]
    numerator: Ref
    denominator: Ref
    left: Ref
    right: Ref

    def read(self, x: Ref) -> tuple[jax.Array, jax.Array]:
        """monomials(x) @ numerator, and monomials(x) @ denominator."""
        numerator, partial_denominators = tiles.zeros(self.numerator.shape[1]), []
        for span in SPANS:
            (right,) = tiles.products((x, transposed(self.right.at[span])))
            monomials = _multiply(_repeated(x, span.size), right, span, COLUMNS)
            totals = tiles.load_vector(self.denominator.at[span], COLUMNS)
            partial_denominators.append(tiles.scaled(monomials, totals, COLUMNS).sum(axis=1))
            numerator = tiles.add_product(numerator, monomials, self.numerator.at[span])
        return numerator, sum(partial_denominators[1:], partial_denominators[0])

    def read_gradient(self, x: Ref, y: Ref, weights: Weights) -> jax.Array:
        """The gradient of `read` for cotangents weights.numerator · y and weights.denominator."""
        dx = tiles.zeros(DIM)
        for span in SPANS:
            right, d_monomials = tiles.products(
                (x, transposed(self.right.at[span])), (y, transposed(self.numerator.at[span]))
            )
            totals = tiles.load_vector(self.denominator.at[span], COLUMNS)
            d_monomials = tiles.scaled(d_monomials, weights.numerator, ROWS) + tiles.scaled(
                tiles.spread(totals, COLUMNS, span.size), weights.denominator, ROWS
            )
            d_left = d_monomials * _with_ones(right, span, COLUMNS)
            for start in range(0, span.size, DIM):
                dx += d_left[:, start : start + DIM]
            dx = tiles.add_product(dx, d_monomials * _repeated(x, span.size), self.right.at[span])
        return dx

    def extended(self, x: Ref, y: Ref, weights: Weights, kept: Weights) -> Self:
        """`kept` times the sums, plus the chunk's tokens times `weights`. Ends all reading."""
        blocks = []
        for rows, block in zip(BLOCKS, self.blocks, strict=True):
            left, right = tiles.products(
                (self.left.at[rows], transposed(x)), (self.right.at[rows], transposed(x))
            )
            terms = _multiply(left, right, rows, ROWS)
            total = tiles.load_vector(self.denominator.at[rows], ROWS) * kept.denominator
            total += tiles.scaled(terms, weights.denominator, COLUMNS).sum(axis=1)
            terms = tiles.scaled(terms, weights.numerator, COLUMNS)
            blocks.append(tiles.add_product(block * kept.numerator, terms, y))
            self.denominator[rows] = total
        return self._replace(blocks=blocks)

    def publish(self) -> None:
        """Refreshes the numerator's copy. `wgmma` sees it only after a `commit_smem`."""
        for rows, block in zip(BLOCKS, self.blocks, strict=True):
            self.numerator[rows] = block.astype(self.numerator.dtype)


def _repeated(x: Ref, width: int) -> jax.Array:
    """The left factors of a span: each run of 16 features has x itself."""
    return jnp.concatenate([tiles.load_matrix(x)] * (width // DIM), axis=1)


def _with_ones(right: jax.Array, span: pl.Slice, axis: int) -> jax.Array:
    """Gives the linear features, which come first, their right factor of 1."""
    if span.start >= DIM:
        return right
    return right + _indicator(tiles.arange(span.size, axis) < DIM, axis, right.shape[1])


def _multiply(left: jax.Array, right: jax.Array, span: pl.Slice, axis: int) -> jax.Array:
    """The features `span`, which run along `axis`, from their picked factors."""
    product = left * _with_ones(right, span, axis)
    if span.start + span.size <= CONSTANT:
        return product
    is_constant = tiles.arange(span.size, axis) == CONSTANT - span.start
    return product + _indicator(is_constant, axis, right.shape[1])


def _indicator(condition: jax.Array, axis: int, width: int) -> jax.Array:
    return tiles.spread(jnp.where(condition, 1.0, 0.0), axis, width)
