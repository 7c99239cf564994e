"""The backward pass. With out = numerator / denominator, the cotangents of a query i are

    d_numerator[i]   = d_out[i] / denominator[i]
    d_denominator[i] = -(d_out[i] · out[i]) / denominator[i]
    d_w[i, j]        = decay[i - j] · (d_numerator[i] · v[j]) + d_denominator[i]

dq needs the sums over earlier keys, so a forward walk builds them again. dk and dv need the sums
of features(q) ⊗ d_numerator and features(q) · d_denominator over later queries, so the second
walk runs in reverse: the forward pass with queries and keys exchanged. Those sums begin as the
cotangent of the outgoing moments and end as the gradient of the incoming ones.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.taylor.features import Moments
from pallas_kernels.taylor.hopper import tiles
from pallas_kernels.taylor.hopper.chunk import Chunk, Weights
from pallas_kernels.taylor.hopper.forward import taylor
from pallas_kernels.taylor.hopper.sums import Sums
from pallas_kernels.taylor.hopper.tiles import COLUMNS, DIM, ROWS, SCALE, Ref, transposed
from pallas_kernels.taylor.hopper.walk import first_sums, strip_count, token_scalars, walk


class Residuals(NamedTuple):
    """The forward pass's inputs, `first_sums`, output and 1 / denominator as `token_scalars`."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    first: Moments | None
    documents: jax.Array | None
    log_decay: jax.Array | None
    out: jax.Array
    reciprocal: jax.Array


def backward(
    saved: Residuals, d_out: jax.Array, d_moments: Moments | None, **options: Any
) -> tuple[jax.Array, jax.Array, jax.Array, Moments | None]:
    """The gradients of q, k, v and the incoming moments."""
    q, k, v, first, documents, log_decay, out, reciprocal = saved
    strips = strip_count(v)
    inputs = {"q": q, "k": k, "v": v, "d_out": d_out, "reciprocal": reciprocal}
    # Each strip has its own share of dq and dk; several shares are added before rounding.
    shares = jax.ShapeDtypeStruct(
        (*q.shape[:3], strips * DIM), q.dtype if strips == 1 else jnp.float32
    )

    queries, _ = walk(
        _query_gradient,
        inputs | {"out": out},
        {"dq": shares, "d_denominator": token_scalars(v)},
        first,
        documents,
        log_decay,
        name="taylor_backward_queries",
        return_sums=False,
        **options,
    )
    if d_moments is not None:
        first_strip = jnp.arange(strips)[:, None] == 0
        d_moments = Moments(d_moments.numerator, d_moments.denominator[:, :, None] * first_strip)
    cotangents = {"reciprocal": reciprocal, "d_denominator": queries["d_denominator"]}
    d_first = first_sums(
        _add_queries,
        {"q": q, "v": d_out} | cotangents,
        d_moments,
        documents,
        log_decay,
        name="taylor_sum_queries",
        reverse=True,
        **options,
    )
    keys, d_moments = walk(
        _key_and_value_gradients,
        inputs | cotangents,
        {"dk": shares, "dv": jax.ShapeDtypeStruct(v.shape, v.dtype)},
        d_first,
        documents,
        log_decay,
        name="taylor_backward_keys",
        return_sums=d_moments is not None,
        reverse=True,
        **options,
    )
    if d_moments is not None:
        d_moments = Moments(
            d_moments.numerator[:, :, 0], d_moments.denominator[:, :, 0].sum(axis=2)
        )
    dq, dk = (
        x.reshape(*q.shape[:3], strips, DIM).sum(axis=3).astype(q.dtype)
        for x in (queries["dq"], keys["dk"])
    )
    return dq, dk, keys["dv"], d_moments


def _query_gradient(
    chunk: Chunk,
    sums: Sums,
    q: Ref,
    k: Ref,
    v: Ref,
    out: Ref,
    d_out: Ref,
    reciprocal: Ref,
    dq: Ref,
    d_denominator: Ref,
) -> Sums:
    inverse = tiles.load_vector(reciprocal, ROWS)
    overlap = (tiles.load_matrix(d_out) * tiles.load_matrix(out)).sum(axis=1)
    cotangents = Weights(inverse, -overlap * inverse)
    d_denominator[...] = cotangents.denominator

    total = sums.read_gradient(q, d_out, chunk.reads().times(cotangents))
    dots, overlaps = tiles.products((q, transposed(k)), (d_out, transposed(v)))
    d_dots = _dots_gradient(chunk, dots, overlaps, cotangents, ROWS)
    dq[...] = tiles.add_product(total, d_dots, k).astype(dq.dtype)
    return sums.extended(k, v, chunk.writes(), chunk.keeps())


def _key_and_value_gradients(
    chunk: Chunk,
    sums: Sums,
    q: Ref,
    k: Ref,
    v: Ref,
    d_out: Ref,
    reciprocal: Ref,
    d_denominator: Ref,
    dk: Ref,
    dv: Ref,
) -> Sums:
    # Keys are the rows here, so that matrices over pairs can be left operands as they stand.
    def cotangents() -> Weights:
        return Weights(*(tiles.load_vector(ref, COLUMNS) for ref in (reciprocal, d_denominator)))

    writes = chunk.writes()
    total = tiles.scaled(sums.read(k)[0], writes.numerator, ROWS)
    (dots,) = tiles.products((k, transposed(q)))
    weights = chunk.decayed(chunk.masked(taylor(dots), COLUMNS), COLUMNS)
    weights = tiles.scaled(weights, cotangents().numerator, COLUMNS)
    dv[...] = tiles.add_product(total, weights.astype(dv.dtype), d_out).astype(dv.dtype)

    total = sums.read_gradient(k, v, writes)
    dots, overlaps = tiles.products((k, transposed(q)), (v, transposed(d_out)))
    d_dots = _dots_gradient(chunk, dots, overlaps, cotangents(), COLUMNS)
    dk[...] = tiles.add_product(total, d_dots, q).astype(dk.dtype)
    return _add_queries(chunk, sums, q, d_out, reciprocal, d_denominator)


def _add_queries(
    chunk: Chunk, sums: Sums, q: Ref, v: Ref, reciprocal: Ref, d_denominator: Ref
) -> Sums:
    """In reverse, the output's cotangent takes the place of `v`."""
    cotangents = Weights(*(tiles.load_vector(ref, ROWS) for ref in (reciprocal, d_denominator)))
    return sums.extended(q, v, chunk.reads().times(cotangents), chunk.keeps())


def _dots_gradient(
    chunk: Chunk, dots: jax.Array, overlaps: jax.Array, cotangents: Weights, query_axis: int
) -> jax.Array:
    """The gradient of `dots`, which are q[i] · k[j], given `overlaps`, d_out[i] · v[j]."""
    d_weights = tiles.scaled(chunk.decayed(overlaps, query_axis), cotangents.numerator, query_axis)
    d_weights += tiles.spread(cotangents.denominator, query_axis)
    return chunk.masked(d_weights * (SCALE + dots * SCALE**2), query_axis)
