"""The selective scan as its definition, for tests. JAX's backward pass keeps every state."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.core.layout import pad_time


class Tokens(NamedTuple):
    """What a back end is given for each token. At padding it is all zeros.

    Attributes:
        u: [batch, time, channels].
        step: the same shape, in float32.
        b, c: [batch, time, state_dim], of the type of `u`.
        forget: [batch, time, 1], in float32, which is added to the log decay. It is `FORGET` at
            a document's first token, and otherwise 0.
    """

    u: jax.Array
    step: jax.Array
    b: jax.Array
    c: jax.Array
    forget: jax.Array

    def padded(self, multiple: int) -> "Tokens":
        """With padding at the end, up to a multiple of that many tokens."""
        extra = -self.u.shape[1] % multiple
        return Tokens(*(pad_time(x, extra) for x in self))


def unsupported(u: jax.Array, a: jax.Array) -> str | None:
    """Takes every shape and type."""
    return None


def scan(
    tokens: Tokens, a: jax.Array, states: jax.Array, *, interpret: bool = False
) -> tuple[jax.Array, jax.Array]:
    """The outputs, of the type of `tokens.u`, and the states after the last token.

    `a` is [state_dim, channels] and `states` [batch, state_dim, channels], both in float32.
    """

    def advance(states: jax.Array, token: Tokens) -> tuple[jax.Array, jax.Array]:
        decay = jnp.exp(token.step[:, None] * a + token.forget[:, None])
        states = decay * states + (token.step * token.u)[:, None] * token.b[..., None]
        return states, (states * token.c[..., None]).sum(axis=1)

    states, y = jax.lax.scan(advance, states, Tokens(*(x.swapaxes(0, 1) for x in tokens)))
    return y.swapaxes(0, 1).astype(tokens.u.dtype), states
