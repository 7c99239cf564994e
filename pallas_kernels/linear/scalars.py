"""The numbers that each token has for each head, on their way into a kernel and back.

Inside, they are [batch, heads, time], a whole number of chunks long.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.core.decay import Running
from pallas_kernels.core.layout import pad_time


class Scalars(NamedTuple):
    running: Running
    strength: jax.Array | None

    @classmethod
    def of(cls, gate: jax.Array, strength: jax.Array | None, chunk: int) -> "Scalars":
        """From [batch, time, heads]. The tokens that fill the last chunk do not decay."""
        gate, strength = jax.tree.map(
            lambda x: pad_time(x, -x.shape[1] % chunk).swapaxes(1, 2), (gate, strength)
        )
        running = Running.of(_in_chunks(gate, chunk), axis=3)
        return cls(Running(*(x.reshape(gate.shape) for x in running)), strength)


class Slopes(NamedTuple):
    """The scalars' gradients, as a kernel leaves them.

    A gate's is the sum over every path that crosses it. Each term here carries a decay. The usual
    q·dq - k·dk is a difference of terms that carry none, and loses a strong gate's gradient.

    Attributes:
        up_to: counts for the gates of the chunk up to and including this token's.
        after: counts for the later gates of the chunk.
    """

    up_to: jax.Array
    after: jax.Array
    strength: jax.Array | None

    def gradients(self, length: int, chunk: int) -> tuple[jax.Array, jax.Array | None]:
        """Those of the gate and the strength, [batch, time, heads]."""
        up_to, after = _in_chunks(self.up_to, chunk), _in_chunks(self.after, chunk)
        shifted = jnp.concatenate([jnp.zeros_like(after[..., :1]), after[..., :-1]], axis=3)
        d_gate = jax.lax.cumsum(up_to, axis=3, reverse=True) + jax.lax.cumsum(shifted, axis=3)
        both = d_gate.reshape(self.up_to.shape), self.strength
        return jax.tree.map(lambda x: x[..., :length].swapaxes(1, 2), both)


def _in_chunks(x: jax.Array, chunk: int) -> jax.Array:
    return x.reshape(*x.shape[:2], -1, chunk)
