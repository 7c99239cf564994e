"""Hyena: a gated convolution as long as the sequence, whose filter a small network draws."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from based_jax.mixers.recurrent import RecurrentMixer, RecurrentState
from based_jax.nn import checks
from based_jax.nn.layers import normal, parameter
from based_jax.nn.long_conv import convolve_long
from based_jax.nn.parts import Parts
from based_jax.nn.recurrence import numbered, positions
from based_jax.nn.softmax import padded_to
from pallas_kernels.core import segments

QUERIES_AT_ONCE = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class HyenaConfig:
    """Hyena.

    Attributes:
        filter_length: the number of tokens that the long filter spans.
        filter_width: the hidden width of the network that draws it.
        taps: the span of the short convolution.
    """

    filter_length: int = 1024
    filter_width: int = 64
    taps: int = 3

    def __post_init__(self) -> None:
        checks.at_least(2, self, "filter_length")
        checks.at_least(1, self, "filter_width", "taps")


class Memory(NamedTuple):
    history: jax.Array
    inputs: jax.Array  # [batch, capacity, width]: the long filter's inputs, the newest last.
    length: jax.Array


class Hyena(RecurrentMixer[Memory], kind="hyena", config=HyenaConfig):
    """[a, b, v] = conv(project(x)), u = a ⊙ v, and y = out(b ⊙ (f ∗ u + skip ⊙ u)).

    A plain pass uses the FFT. With a state or segment ids the sum is direct, and so quadratic in
    time up to `filter_length`. Its state grows to that length too.
    """

    state_key = "filter_length"

    def grow_state(self, state: RecurrentState, wanted: RecurrentState) -> RecurrentState:
        return padded_to(state, wanted, at_start=True)  # The newest input is last.

    def make_layers(self, config: HyenaConfig, parts: Parts) -> None:
        self.config, length, hidden = config, config.filter_length, config.filter_width
        width = parts.width
        self.project = parts.project(3 * width, None, bias=True)
        self.conv = parts.conv(3 * width, config.taps, bias=True)
        angle = 1e-4 * 2 * np.pi * np.arange(length) / length
        lags = np.stack([np.linspace(0, 1, length), np.cos(angle), -np.sin(angle)], axis=1)
        self.lags = parameter(jnp.asarray(lags, jnp.float32))
        exact = functools.partial(parts.dense, axes=(None, None), bias=True, dtype=jnp.float32)
        self.filter_layers = nnx.List([exact(n, hidden) for n in (3, hidden, hidden)])
        self.filter_out = exact(hidden, width, bias=False)
        self.frequency = parameter(jnp.ones(hidden))
        self.skip = parameter(normal(parts.rngs, (width,), 1))
        self.out = parts.output(width, None, bias=True)

    def empty_memory(self, batch_size: int, max_length: int | None) -> Memory:
        capacity = min(self.config.filter_length, max_length or self.config.filter_length)
        inputs = jnp.zeros((batch_size, capacity, self.skip.size), self.out.dtype)
        return Memory(self.conv.empty_history(batch_size), inputs, jnp.zeros(batch_size, jnp.int32))

    def long_filter(self, length: int) -> jax.Array:
        """f_τ for the first `length` lags, [lags, width], with the skip at τ = 0."""
        h = self.lags[:length]
        for layer in self.filter_layers:
            h = jnp.sin(self.frequency[...] * layer(h))
        rates = np.linspace(math.log(100) / 1.5, math.log(100) / 0.3, self.skip.size)
        fade = np.exp(-np.linspace(0, 1, self.config.filter_length)[:length, None] * rates)
        return (self.filter_out(h) * fade.astype(np.float32)).at[0].add(self.skip[...])

    def mix_alone(self, x: jax.Array, documents: jax.Array | None) -> jax.Array:
        if documents is not None:
            return super().mix_alone(x, documents)
        gate, u, _ = self._inputs(x, self.conv.empty_history(len(x)), None)
        return self.out(gate * convolve_long(u, self.long_filter(x.shape[1])))

    def mix(
        self, x: jax.Array, memory: Memory, documents: jax.Array | None
    ) -> tuple[jax.Array, Memory]:
        gate, u, history = self._inputs(x, memory.history, documents)
        numbers, capacity = numbered(documents, x.shape[1]), memory.inputs.shape[1]
        position, length = positions(x, memory.length, documents)
        joined, taps = jnp.concatenate([memory.inputs, u], axis=1), self.long_filter(capacity)[::-1]
        lags = jnp.arange(capacity)[::-1, None]

        def newest(stop: jax.Array, row: jax.Array, count: jax.Array) -> jax.Array:
            """The `count` inputs that end at new token `stop`, behind zeros."""
            return jnp.where(lags < count, jax.lax.dynamic_slice_in_dim(row, stop, capacity), 0)

        def convolve_at(t: jax.Array) -> jax.Array:
            return (taps * jax.vmap(newest, (None, 0, 0))(t + 1, joined, position[:, t] + 1)).sum(1)

        queries = jnp.arange(x.shape[1])
        y = jax.lax.map(jax.checkpoint(convolve_at), queries, batch_size=QUERIES_AT_ONCE).swapaxes(
            0, 1
        )
        if capacity < self.config.filter_length:
            y = segments.flag_overflow(y, numbers, position, capacity)
        real = jnp.broadcast_to((numbers != segments.PADDING).sum(axis=1), length.shape)
        return self.out(gate * y), Memory(history, jax.vmap(newest)(real, joined, length), length)

    def _inputs(self, x: jax.Array, history: jax.Array, documents: jax.Array | None) -> Any:
        mixed, history = self.conv.over(self.project(x), history, documents)
        a, gate, v = jnp.split(mixed, 3, axis=-1)
        return gate, a * v, history

    def paper_state_entries(self, length: int) -> int:
        return self.skip.size * length
