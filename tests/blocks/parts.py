"""Small parts of a user's own, some of them wrong on purpose."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from based_jax import MLP, Block, Norm, nn


class Tanh(Norm):
    def make_layers(self, config, parts):
        self.gain = nn.parameter(jnp.ones(parts.width))

    def __call__(self, x):
        return self.gain[...] * jnp.tanh(x)


class Leaky(Block):
    """The first layer leaves a running sum that ignores documents, and the third reads it."""

    def make_layers(self, config, parts):
        super().make_layers(config, parts)
        self.index = parts.index

    def empty_memory(self, batch_size, max_length):
        return jnp.zeros((batch_size, 1, 1))

    def forward(self, h, call):
        if self.index == 0:
            call.shared["total"] = call.memory + jnp.cumsum(0.1 * h[..., :1], axis=1)
            call.memory = call.shared["total"][:, -1:]
        if self.index == 2:
            h = h + jnp.tanh(call.shared["total"])
        return super().forward(h, call)


class SeesAhead(Block):
    def forward(self, h, call):
        return h + jnp.roll(h, -1, axis=1)


@dataclasses.dataclass(frozen=True)
class RecordingConfig:
    weight: float = 1.0
    counts_padding: bool = False


class Recording(MLP, config=RecordingConfig):
    """Its loss pulls `pulled`, which nothing else reads, towards 0."""

    def make_layers(self, config, parts):
        self.config, self.index = config, parts.index
        self.out = parts.output(parts.width, None)
        self.pulled = nn.parameter(jnp.ones(1), decayed=False)
        self.calls = nnx.BatchStat(jnp.zeros((), jnp.int32))

    def __call__(self, x, call):
        self.calls[...] += 1
        loss = self.config.weight * jnp.square(self.pulled[...]).sum()
        self.sow(nn.Loss, "pull", loss + self.config.counts_padding * jnp.square(x[..., 0]).mean())
        self.sow(nnx.Intermediate, "place", jnp.array([self.index, -3.0 * self.index]))
        return self.out(x)


@dataclasses.dataclass(frozen=True)
class SpoilingConfig:
    where: str = "output"


class Spoiling(MLP, config=SpoilingConfig):
    def make_layers(self, config, parts):
        self.where = config.where
        self.zero = nn.parameter(jnp.zeros(1))

    def __call__(self, x, call):
        zero = self.zero[...].sum()
        if self.where == "loss":
            self.sow(nn.Loss, "ratio", 1 / zero)
        return x * {"output": jnp.log(zero), "gradient": jnp.sqrt(zero)}.get(self.where, 1)


class WithFlaxLayers(MLP):
    def make_layers(self, config, parts):
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, x, call):
        return self.dropout(x)


class WithBatchNorm(Norm):
    def make_layers(self, config, parts):
        self.norm = nnx.BatchNorm(parts.width, rngs=parts.rngs)

    def __call__(self, x):
        return self.norm(jax.nn.gelu(x))


class CallsItsMixer(Block):
    def forward(self, h, call):
        return h + self.mixer(self.mixer_norm(h))[0]
