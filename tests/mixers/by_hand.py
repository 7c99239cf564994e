"""A user's mixer that uses none of our parts, and handles padding and documents itself."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

import based_jax


@dataclasses.dataclass(frozen=True)
class MeanConfig:
    bias: bool = False


class RunningMean(based_jax.Mixer, config=MeanConfig):
    def __init__(self, width, config, *, dtype=jnp.float32, output_std=0.02, rngs):
        init = nnx.initializers.normal(output_std)
        self.out = nnx.Linear(
            width, width, use_bias=config.bias, kernel_init=init, dtype=dtype, rngs=rngs
        )

    def init_state(self, batch_size, max_length=None):
        """The document's sum, its length, and its segment id."""
        return tuple(jnp.zeros((batch_size, n)) for n in (self.out.in_features, 1, 1))

    def __call__(self, x, state=None, *, segment_ids=None):
        def token(state, inputs):
            (total, count, segment), (x, new) = state, inputs
            real, named = new != 0, new > 0
            keep = ~(named & (segment != 0) & (new != segment))
            total, count = keep * total + real * x, keep * count + real
            return (total, count, jnp.where(named, new, segment)), total / jnp.maximum(count, 1)

        # Without ids every token is real, and the document continues.
        ids = jnp.full(x.shape[:2], -1) if segment_ids is None else segment_ids
        inputs = x.swapaxes(0, 1), ids.T[..., None]
        final, means = jax.lax.scan(token, state or self.init_state(len(x)), inputs)
        return self.out(means.swapaxes(0, 1)), None if state is None else final
