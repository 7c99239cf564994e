"""Keeps dq right in 16 bits when the keys share a large mean.

A softmax ignores what its scores share, so a query's score gradients sum to zero, and the keys'
mean drops out of dq. Rounded to 16 bits they do not, and what is left is multiplied by that mean.
XLA's backward passes subtract that remainder. A fused kernel is given keys without their mean.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.core.layout import repeat_heads
from pallas_kernels.core.segments import PADDING, document_edges

# The error in dq grows with the ratio of the mean's norm to that of the keys' spread about it.
DOMINANT = 2


def with_centred_gradients(attend: Callable[..., Any]) -> Callable[..., Any]:
    """For a fused kernel of (q, k, v, documents), whose backward pass we cannot always reach.

    If any document's keys share a mean, both passes run again without it. Results never change.
    """

    def forward(q: jax.Array, k: jax.Array, v: jax.Array, documents: Any) -> tuple:
        results, pullback = jax.vjp(lambda *qkv: attend(*qkv, documents), q, k, v)
        return results, (pullback, q, k, v, documents)

    def backward(saved: tuple, cotangents: Any) -> tuple:
        pullback, q, k, v, documents = saved
        mean = _shared_mean(k, documents)

        def centred(q: jax.Array, k: jax.Array, v: jax.Array) -> Any:
            results = attend(q, k - mean, v, documents)
            if not isinstance(results, tuple):
                return results
            means = repeat_heads(mean[:, -q.shape[1] :], q.shape[2])
            shared = (q.astype(jnp.float32) * means).sum(axis=-1) * q.shape[-1] ** -0.5
            return results[0], results[1] + shared

        gradients = jax.lax.cond(
            mean.any(),
            lambda: jax.vjp(centred, q, k, v)[1](cotangents),
            lambda: pullback(cotangents),
        )
        return *gradients, None

    function = jax.custom_vjp(lambda *arrays: attend(*arrays))
    function.defvjp(forward, backward)
    return function


def _shared_mean(k: jax.Array, documents: jax.Array | None) -> jax.Array:
    """For each key, its document's mean where that dominates a head, and else zero.

    It has the keys' type, in which the difference of two close numbers is exact.
    """
    keys = k.astype(jnp.float32)
    mean = _document_mean(keys, documents)
    shared = jnp.square(mean).sum(axis=-1, keepdims=True)
    total = _document_mean(jnp.square(keys).sum(axis=-1, keepdims=True), documents)
    return jnp.where(shared > DOMINANT**2 * (total - shared), mean, 0).astype(k.dtype)


def _document_mean(x: jax.Array, documents: jax.Array | None) -> jax.Array:
    """Zero for a key that is alone, or padding. A GPU would sum a scatter in a varying order."""
    if documents is None:
        return x.mean(axis=1, keepdims=True)
    start, stop = document_edges(documents)
    real = (documents > PADDING)[..., None, None]
    sums = jnp.pad(jnp.where(real, x, 0).cumsum(axis=1), ((0, 0), (1, 0), (0, 0), (0, 0)))
    before, after = (jnp.take_along_axis(sums, i[..., None, None], axis=1) for i in (start, stop))
    count = (stop - start)[..., None, None]
    return jnp.where(real & (count > 1), (after - before) / count, 0)
