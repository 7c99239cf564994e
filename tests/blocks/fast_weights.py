"""Test-time training: a matrix takes a gradient step at each token, from a learned first value."""

import dataclasses

import jax
import jax.numpy as jnp

from based_jax import RecurrentMixer, nn


@dataclasses.dataclass(frozen=True)
class FastWeightsConfig:
    dim: int = 8
    rate: float = 0.2


class FastWeights(RecurrentMixer, config=FastWeightsConfig):
    def make_layers(self, config, parts):
        self.rate = config.rate
        self.query, self.key, self.value = (parts.project(config.dim, None) for _ in range(3))
        self.first = nn.parameter(0.1 * jnp.eye(config.dim))
        self.out = parts.output(config.dim, None)

    def empty_memory(self, batch_size, max_length):
        return jnp.tile(self.first[...], (batch_size, 1, 1))

    def mix(self, x, memory, documents):
        def read(w, u):
            return jnp.einsum("bk,bkv->bv", jnp.tanh(u) / u.shape[-1] ** 0.5, w)

        def step(w, q, k, v):
            w -= self.rate * jax.grad(lambda w: jnp.square(read(w, k) - v).sum())(w)
            return w, read(w, q)

        inputs, empty = (self.query(x), self.key(x), self.value(x)), self.empty_memory(len(x), None)
        y, memory = nn.scan_tokens(step, memory, inputs, documents, empty=empty)
        return self.out(y), memory
