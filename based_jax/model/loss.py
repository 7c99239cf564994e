"""Cross-entropy that holds the logits of only a slice of the sequence at a time."""

import jax
import jax.numpy as jnp

from based_jax.model.language_model import LanguageModel
from based_jax.sharding import constrain, shard_count
from based_jax.tasks.base import IGNORED

# Per device: 256 MB of float32.
MAX_LOGITS = 1 << 26


def at_positions(features: jax.Array, positions: jax.Array | None) -> jax.Array:
    """The features at `positions` [batch, count], so that the head reads no others; or all."""
    if positions is None:
        return features
    return jnp.take_along_axis(features, positions[..., None], axis=1, mode="promise_in_bounds")


def token_losses(model: LanguageModel, features: jax.Array, labels: jax.Array) -> jax.Array:
    """-ln p(label) for each position [batch, time], and 0 where the label is `IGNORED`."""
    batch, length, width = features.shape
    vocab_size = model.config.vocab_size
    # Slices are cut inside each device's own stretch of time, so that none changes hands.
    stretches = shard_count((length,), ("time",))
    devices = shard_count((batch, length, vocab_size), ("batch", "time", "vocab"))
    stretch = length // stretches
    count = min(stretch, -(-batch * length * vocab_size // (devices * MAX_LOGITS)))

    def score(inputs: tuple[jax.Array, jax.Array]) -> jax.Array:
        features, labels = inputs
        logits = constrain(model.logits(features), "batch", "time", None, "vocab")
        # A masked sum, unlike a gather, needs no logit from another device.
        chosen = jnp.where(labels[..., None] == jnp.arange(vocab_size), logits, 0).sum(-1)
        return jnp.where(labels == IGNORED, 0, jax.nn.logsumexp(logits, axis=-1) - chosen)

    features = features.reshape(batch, stretches, stretch, width)
    labels = labels.reshape(batch, stretches, stretch)
    if count == 1:
        return score((features, labels)).reshape(batch, length)

    def slices(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, 0), (0, -stretch % count), (0, 0)][: x.ndim])
        return jnp.moveaxis(x.reshape(batch, stretches, count, -1, *x.shape[3:]), 2, 0)

    losses = jax.lax.map(jax.checkpoint(score), (slices(features), slices(labels)))
    losses = jnp.moveaxis(losses, 0, 2).reshape(batch, stretches, -1)
    return losses[..., :stretch].reshape(batch, length)
