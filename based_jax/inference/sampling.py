"""From logits to the next token."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from pallas_kernels.errors import UserError

# Beyond these, dividing would take the logits out of the range of float32.
COLDEST, HOTTEST = 1e-20, 1e20
# Stands for the token of a row whose logits are not finite.
NO_TOKEN = -1


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Greedy at temperature 0; otherwise temperature, then top-k, then top-p."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    vocab_size: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"temperature must be at least 0, not {self.temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise UserError(f"top_k must be at least 1, not {self.top_k}")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UserError(f"top_p must be above 0 and at most 1, not {self.top_p}")

    def choose(self, logits: jax.Array, key: jax.Array, step: jax.Array | int) -> jax.Array:
        """Each row's token at that step of a generation, or `NO_TOKEN`."""
        token = self(logits, jax.random.fold_in(key, step)).astype(jnp.int32)
        return jnp.where(jnp.isfinite(logits[:, : self.vocab_size]).all(axis=-1), token, NO_TOKEN)

    def __call__(self, logits: jax.Array, key: jax.Array) -> jax.Array:
        """One token for each row of `logits` [batch, vocabulary]."""
        logits = logits[:, : self.vocab_size]
        if self.temperature < COLDEST:
            return logits.argmax(axis=-1)
        logits /= min(self.temperature, HOTTEST)
        if self.top_k is None and self.top_p is None:
            return jax.random.categorical(key, logits)
        size = logits.shape[-1]
        logits, tokens = jax.lax.top_k(logits, min(self.top_k or size, size))
        if self.top_p is not None:
            probabilities = jax.nn.softmax(logits)
            likelier = jnp.cumsum(probabilities, axis=-1) - probabilities
            logits = jnp.where(likelier < self.top_p, logits, -jnp.inf)
        rank = jax.random.categorical(key, logits)
        return jnp.take_along_axis(tokens, rank[:, None], axis=-1)[:, 0]
