"""The forget gate's arithmetic, which the back ends share.

After a strong decay a token's output is almost its own value, and the gradients of q, k and the
gate are tiny. The usual formulas give them as differences of terms that are not. Here they come
only from terms that carry a decay themselves.

A pair's *flow* is its decayed weight times that weight's cotangent.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.core.decay import Running
from pallas_kernels.taylor.features import taylor


class Decays(NamedTuple):
    """What a gate does in each chunk. All are float32 [..., chunk], but `keep` is [..., 1].

    Attributes:
        running: gives the decay between two tokens of the chunk.
        read: the decay from the chunk's start up to and including each token.
        write: the decay after each token, to the chunk's end.
        keep: the decay over the whole chunk.
    """

    running: Running
    read: jax.Array
    write: jax.Array
    keep: jax.Array

    @classmethod
    def of(cls, gate: jax.Array) -> "Decays":
        """From a result of `gate_documents`, whose last axis runs over one chunk."""
        running = Running.of(gate, gate.ndim - 1)
        end = Running(*(x[..., -1:] for x in running))
        read = jnp.exp(running.total())
        return cls(running, read, jnp.exp(end.since(running)), read[..., -1:])


def gate_gradient(reading: jax.Array, writing: jax.Array, carried: jax.Array) -> jax.Array:
    """For each token of [..., chunk], the flow from all keys before it to all queries from it on.

    Args:
        reading: the flow into each query from all earlier keys, less that from its own key into
            the chunk's later queries.
        writing: the flow from each key into later chunks.
        carried: the flow from earlier chunks into later ones.
    """
    axis = reading.ndim - 1
    # Shifted rather than subtracted: the last key's flow has no decay, and would swamp the rest.
    before = jnp.concatenate([jnp.zeros_like(writing[..., :1]), writing[..., :-1]], axis)
    return jax.lax.cumsum(reading, axis, reverse=True) + jax.lax.cumsum(before, axis) + carried


def own_cotangent(
    direct: jax.Array, inflow: jax.Array, weight: jax.Array, reciprocal: jax.Array
) -> jax.Array:
    """The cotangent of the `weight` that a query gives its own key.

    Its `direct` form, (v - out) · d_out, cancels where that weight is most of the denominator. But
    scaling all of a query's weights changes nothing, so its own flow is minus the `inflow` from
    earlier keys.
    """
    return jnp.where(weight * reciprocal > 0.5, -inflow / weight, direct)


def average_with_own(
    q: jax.Array, k: jax.Array, v: jax.Array, numerator: jax.Array, denominator: jax.Array
) -> jax.Array:
    """The output, given the sums over earlier keys, in a form that autodiff does not cancel."""
    own = taylor((q * k).sum(axis=-1) * q.shape[-1] ** -0.5)
    return v + (numerator - denominator[..., None] * v) / (denominator + own)[..., None]
