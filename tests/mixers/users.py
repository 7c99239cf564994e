"""A user's mixers: the manual's, and one that uses the parts which that one does not."""

import dataclasses
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from based_jax import RecurrentMixer, nn
from based_jax.mixers.base import mixer_for

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "own-mixer.md"
SOURCE = re.search(r"```python\n# my_mixers.py\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
exec(SOURCE, _names := {"__name__": __name__})
GatedRecurrence, GatedRecurrenceConfig = _names["GatedRecurrence"], _names["GatedRecurrenceConfig"]
WIDTH = 16


@dataclasses.dataclass(frozen=True)
class PeakConfig:
    heads: int = 2


class Peak(RecurrentMixer, config=PeakConfig):
    """The running maximum of rotated unit vectors, which are 0/0 at padding."""

    def make_layers(self, config, parts):
        self.heads = config.heads
        self.value, self.out = parts.project(parts.width), parts.output(parts.width)
        self.norm = nn.RMSNorm(parts.width // config.heads)
        self.scale = nn.parameter(jnp.ones(parts.width // config.heads))

    def empty_memory(self, batch_size, max_length):
        peak = jnp.full((batch_size, self.heads, self.scale.size), -jnp.inf)
        return {"peak": peak}, jnp.zeros(batch_size, jnp.int32)

    def mix(self, x, memory, documents):
        def step(memory, u):
            u = self.scale[...] * (u / jnp.linalg.norm(u, axis=-1, keepdims=True))
            peak = jnp.maximum(memory["peak"], u)
            return {"peak": peak}, (peak, u)

        position, count = nn.positions(x, memory[1], documents)
        u = nn.rotate(nn.split_heads(self.value(x), self.heads), position)
        empty, _ = self.empty_memory(len(x), None)
        (peak, u), last = nn.scan_tokens(step, memory[0], (u,), documents, empty=empty)
        return self.out(nn.merge_heads(self.norm(peak + u))), (last, count)


def build(config, dtype="float32"):
    """With weights large enough for every path to matter. It compiles nothing."""
    rng = np.random.default_rng(0)
    mixer = nnx.eval_shape(lambda: mixer_for(config)(WIDTH, config, dtype=dtype, rngs=nnx.Rngs(0)))
    return jax.tree.map(lambda w: jnp.float32(0.3 * rng.standard_normal(w.shape)), mixer)
