"""Mixers through which a stated number of bits pass: a recurrent one, and full attention."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from based_jax import RecurrentMixer, mixers, nn


@dataclasses.dataclass(frozen=True)
class RoundedMemoryConfig:
    """Linear attention with no feature map.

    Attributes:
        key_dim, value_dim: the sides of each head's state.
        bits: what each of its numbers is rounded to. Half of them come after the point.
        period: the tokens between roundings, which is the length of a table.
    """

    key_dim: int = 4
    value_dim: int = 4
    bits: int = 4
    period: int = 8
    heads: int = 4

    @property
    def state_bits(self) -> int:
        return self.heads * self.key_dim * self.value_dim * self.bits


class Memory(NamedTuple):
    sums: jax.Array
    length: jax.Array


class RoundedMemory(RecurrentMixer[Memory], config=RoundedMemoryConfig):
    """S_t = S_{t-1} + k_t v_tᵀ and y_t = S_tᵀ q_t, with S rounded after each `period` tokens."""

    def make_layers(self, config: RoundedMemoryConfig, parts: nn.Parts) -> None:
        self.config = config
        keys, values = config.heads * config.key_dim, config.heads * config.value_dim
        self.query, self.key = parts.project(keys), parts.project(keys)
        self.value, self.out = parts.project(values), parts.output(values)

    def empty_memory(self, batch_size: int, max_length: int | None) -> Memory:
        shape = batch_size, self.config.heads, self.config.key_dim, self.config.value_dim
        return Memory(jnp.zeros(shape, jnp.float32), jnp.zeros(batch_size, jnp.int32))

    def mix(
        self, x: jax.Array, memory: Memory, documents: jax.Array | None
    ) -> tuple[jax.Array, Memory]:
        """A token at a time, since each row may be anywhere in its period."""

        def step(memory: Memory, *token: jax.Array) -> tuple[Memory, jax.Array]:
            q, k, v = token
            sums, length = memory.sums + k[..., None] * v[:, :, None], memory.length + 1
            within = length[:, None, None, None] % self.config.period
            carried = jnp.where(within, sums, rounded(sums, self.config.bits))
            return Memory(carried, length), (q[..., None] * sums).sum(axis=2)

        y, memory = nn.scan_tokens(step, memory, self._inputs(x), documents)
        return self._output(y, x), memory

    def mix_alone(self, x: jax.Array, documents: jax.Array | None) -> jax.Array:
        """A period at a time."""
        if documents is not None:
            return super().mix_alone(x, documents)
        cuts = list(range(self.config.period, x.shape[1], self.config.period))
        periods = (jnp.split(a.swapaxes(1, 2), cuts, axis=2) for a in self._inputs(x))
        sums, outputs = self.empty_memory(len(x), None).sums, []
        for q, k, v in zip(*periods, strict=True):
            outputs.append(q @ sums + jnp.tril(q @ k.mT) @ v)
            sums = rounded(sums + k.mT @ v, self.config.bits)
        return self._output(jnp.concatenate(outputs, axis=2).swapaxes(1, 2), x)

    def _inputs(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        shape = *x.shape[:2], self.config.heads, -1
        projections = self.query, self.key, self.value
        q, k, v = (project(x).astype(jnp.float32).reshape(shape) for project in projections)
        return q * self.config.key_dim**-0.5 / self.config.period, k * self.config.period**-0.5, v

    def _output(self, y: jax.Array, x: jax.Array) -> jax.Array:
        return self.out(y.reshape(*x.shape[:2], -1).astype(x.dtype))


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoundedReadConfig(mixers.AttentionConfig):
    """Full attention that hands each token only a few numbers, of `bits` each."""

    numbers: int = 4
    bits: int = 2


class RoundedRead(mixers.Attention, config=RoundedReadConfig):
    config: RoundedReadConfig

    def make_layers(self, config: Any, parts: nn.Parts) -> None:
        super().make_layers(config, parts)
        self.narrow = parts.project(config.numbers)
        self.widen = parts.output(config.numbers)

    def __call__(self, x: jax.Array, state: Any = None, **options: Any) -> tuple[jax.Array, Any]:
        read, state = super().__call__(x, state, **options)
        return self.widen(rounded(self.narrow(read), self.config.bits)), state


def rounded(x: jax.Array, bits: int) -> jax.Array:
    """One of 2^bits levels, of which one is zero. Gradients see only the clipping."""
    spacing, half = 2 ** (1 - bits / 2), 2 ** (bits - 1)
    x = x.clip(-half * spacing, (half - 1) * spacing)
    level = jax.lax.stop_gradient(jnp.round(x / spacing) * spacing)
    return level + (x - jax.lax.stop_gradient(x))
