"""The forward pass. For queries i and keys j of one chunk, with w = 1 + s + s²/2:

numerator[i]   = Σⱼ w[i, j] · decay[i - j] · v[j]  +  monomials(q[i]) @ sums.numerator
denominator[i] = Σⱼ w[i, j]                        +  monomials(q[i]) @ sums.denominator
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.taylor.features import Moments, coefficients
from pallas_kernels.taylor.hopper import tiles
from pallas_kernels.taylor.hopper.chunk import Chunk
from pallas_kernels.taylor.hopper.sums import Sums
from pallas_kernels.taylor.hopper.tiles import DIM, ROWS, SCALE, Ref, transposed
from pallas_kernels.taylor.hopper.walk import first_sums, strip_count, token_scalars, walk


def forward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    moments: Moments | None,
    documents: jax.Array | None,
    log_decay: jax.Array | None,
    *,
    stretches: int,
    keep_denominator: bool,
    interpret: bool,
) -> tuple[jax.Array, Moments | None, jax.Array | None, Moments | None]:
    """The output and the new moments; for the backward pass, 1 / denominator and `first_sums`."""
    outputs = {"out": jax.ShapeDtypeStruct(v.shape, v.dtype)}
    if keep_denominator:
        outputs["reciprocal"] = token_scalars(v)
        # The backward pass subtracts the output from the values.
        outputs["out"] = jax.ShapeDtypeStruct(v.shape, jnp.float32)
    options: Any = {"stretches": stretches, "interpret": interpret}
    first = _to_sums(moments, strip_count(v))
    first = first_sums(
        _add_keys, {"k": k, "v": v}, first, documents, log_decay, name="taylor_sum_keys", **options
    )
    results, last = walk(
        _attend_chunk,
        {"q": q, "k": k, "v": v},
        outputs,
        first,
        documents,
        log_decay,
        name="taylor_forward",
        return_sums=moments is not None,
        **options,
    )
    return results["out"], _to_moments(last), results.get("reciprocal"), first


def taylor(dots: jax.Array) -> jax.Array:
    """1 + s + s²/2, for s = SCALE · dots."""
    return 1 + dots * (SCALE + dots * (SCALE**2 / 2))


def _attend_chunk(
    chunk: Chunk, sums: Sums, q: Ref, k: Ref, v: Ref, out: Ref, reciprocal: Ref | None = None
) -> Sums:
    numerator, denominator = sums.read(q)
    reads = chunk.reads()
    numerator = tiles.scaled(numerator, reads.numerator, ROWS)

    (dots,) = tiles.products((q, transposed(k)))
    weights = chunk.masked(taylor(dots), ROWS)
    inverse = 1 / (denominator * reads.denominator + weights.sum(axis=1))
    numerator = tiles.add_product(numerator, chunk.decayed(weights, ROWS), v)

    out[...] = tiles.scaled(numerator, inverse, ROWS).astype(out.dtype)
    if reciprocal is not None:
        reciprocal[...] = inverse
    return _add_keys(chunk, sums, k, v)


def _add_keys(chunk: Chunk, sums: Sums, k: Ref, v: Ref) -> Sums:
    return sums.extended(k, v, chunk.writes(), chunk.keeps())


def _to_sums(moments: Moments | None, strips: int) -> Moments | None:
    """Multiplies the coefficients in, and gives each strip a copy of the denominator."""
    if moments is None:
        return None
    factor = coefficients(DIM)
    denominator = jnp.repeat(moments.denominator[:, :, None], strips, axis=2)
    return Moments(moments.numerator * factor[:, None], denominator * factor)


def _to_moments(sums: Moments | None) -> Moments | None:
    if sums is None:
        return None
    factor = coefficients(DIM)
    factor = np.divide(1, factor, out=np.zeros_like(factor), where=factor > 0)
    return Moments(
        sums.numerator[:, :, -1] * factor[:, None], sums.denominator[:, :, -1, 0] * factor
    )
