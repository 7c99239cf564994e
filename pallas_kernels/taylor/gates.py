"""What documents and decays do to the state in one step of decoding."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.core.segments import PADDING


class Gates(NamedTuple):
    """Float32 factors [batch, heads].

    Attributes:
        real: 1 for a token, and 0 for padding, which adds nothing.
        numerator, denominator: how much of each sum is kept.
    """

    real: jax.Array
    numerator: jax.Array
    denominator: jax.Array


def make_gates(
    documents: jax.Array,
    log_decay: jax.Array | None,
    shape: tuple[int, ...],
    gate: jax.Array | None = None,
) -> Gates:
    """The gates for `documents` [batch or 1, 1], broadcast to `shape`."""
    real, keep = documents != PADDING, documents <= 0
    if gate is not None:
        keep = jnp.exp(gate[:, 0])
    decay = 1 if log_decay is None else jnp.exp(log_decay * real)
    return Gates(
        *(jnp.broadcast_to(x, shape).astype(jnp.float32) for x in (real, keep * decay, keep))
    )
