import dataclasses

import jax.numpy as jnp
from flax import nnx

import based_jax


@dataclasses.dataclass(frozen=True)
class BufferedConfig:
    pass


class Buffered(based_jax.Mixer, config=BufferedConfig):
    def __init__(self, width, config, *, dtype=jnp.float32, output_std=0.02, rngs):
        self.out = nnx.Linear(width, width, rngs=rngs)
        self.scale = nnx.Variable(jnp.ones(width))

    def init_state(self, batch_size, max_length=None):
        return jnp.zeros(batch_size)

    def __call__(self, x, state=None, *, segment_ids=None):
        return self.out(x * self.scale[...]), state
