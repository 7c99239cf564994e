"""Log-linear attention: a Fenwick hierarchy of O(log n) matrix states.

Seen from position t, position j lies at level ℓ(t, j), the bit length of t XOR j: the nearest
token alone at level 0, and ever larger, older spans above it. Each level has its own memory, and
each query weighs the levels as it likes. For j ≤ p ≤ t, ℓ(t, j) = max(ℓ(t, p), ℓ(p, j)), so moving
on from p only merges the lower levels.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from based_jax.mixers.parts.chunks import Gates
from based_jax.mixers.recurrent import RecurrentState
from based_jax.mixers.scalar_decay import Inputs, Memory, ScalarDecay, ScalarDecayConfig
from based_jax.nn import checks
from based_jax.nn.layers import split_heads
from based_jax.nn.parts import Parts
from based_jax.nn.recurrence import Chunk, numbered, positions, scan_chunks
from based_jax.nn.softmax import padded_to
from pallas_kernels.core import segments
from pallas_kernels.core.dispatch import PORTABLE
from pallas_kernels.core.layout import repeat_heads
from pallas_kernels.core.precision import einsum_for
from pallas_kernels.errors import UserError


@dataclasses.dataclass(frozen=True, kw_only=True)
class LogLinearConfig(ScalarDecayConfig):
    """Log-linear attention.

    Attributes:
        levels: the most levels. Past 2^(levels - 1) tokens, the top one holds all older spans.
    """

    levels: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.at_least(1, self, "levels")
        if self.implementation not in ("auto", *PORTABLE):
            raise UserError(f"log-linear attention has no {self.implementation} kernel; use auto")


class LogLinearAttention(ScalarDecay, kind="log_linear", config=LogLinearConfig):
    """`ScalarDecay`, with key j's share of query t weighted by λ_t[ℓ(t, j)], λ = softplus(·)."""

    fused = False

    config: LogLinearConfig
    sequence_parallel = False

    def grow_state(self, state: RecurrentState, wanted: RecurrentState) -> RecurrentState:
        return padded_to(state, wanted)

    def make_layers(self, config: Any, parts: Parts) -> None:
        super().make_layers(config, parts)
        self.level_weights = parts.project(config.heads * config.levels, bias=True)

    def levels_for(self, length: int | None) -> int:
        most = self.config.levels
        return most if length is None else min(most, int(length - 1).bit_length() + 1)

    def empty_memory(self, batch_size: int, max_length: int | None) -> Memory:
        histories, matrix = super().empty_memory(batch_size, max_length)
        matrices = matrix[:, :, None].repeat(self.levels_for(max_length), axis=2)
        return Memory(histories, (matrices, jnp.zeros(batch_size, jnp.int32)))

    def rule(self, t: Inputs, matrices: Any, documents: jax.Array | None) -> tuple[jax.Array, Any]:
        count, einsum = matrices[0].shape[2], einsum_for(t.v.dtype)
        levels = jnp.arange(count)

        def level(a: jax.Array, b: jax.Array) -> jax.Array:
            return jnp.minimum(32 - jax.lax.clz(a ^ b), count - 1)

        def one_hot(level: jax.Array) -> jax.Array:
            return jax.nn.one_hot(level, count, dtype=jnp.float32)

        def step(carried: tuple, chunk: Chunk, position: jax.Array, *inputs: Any) -> tuple:
            memory, length = carried
            q, k, v, log_decay, weights = map(jnp.float32, inputs)
            gates = Gates.of(chunk, log_decay)
            newest = jnp.where(chunk.documents == chunk.leaving, position, -1).max(axis=1)
            new_length = jnp.where(newest < 0, length, newest + 1)
            before, after = length[:, None] - 1, new_length[:, None] - 1

            pairs = one_hot(level(position[..., None], position[:, None]))
            within = einsum("bihl,bijl->bhij", weights, pairs) * gates.within
            y = einsum("bhij,bjhv->bihv", within * einsum("bihk,bjhk->bhij", q, k), v)
            seen_as = one_hot(jnp.maximum(level(position, before)[..., None], levels))
            asked = einsum("bihm,bilm->bihl", weights, seen_as) * gates.read
            y += einsum("bihlk,bhlkv->bihv", asked[..., None] * q[..., None, :], memory)

            merged = one_hot(jnp.maximum(level(after, before), levels))
            memory = gates.keep[..., None] * jnp.einsum(
                "blm,bhlkv->bhmkv", merged, memory, precision="highest"
            )
            written = one_hot(level(after, position))[:, :, None] * gates.write
            memory += einsum("bjhlk,bjhv->bhlkv", written[..., None] * k[..., None, :], v)
            return (memory, new_length), y

        numbers = numbered(documents, t.x.shape[1])
        position, _ = positions(t.x, matrices[1], documents)
        weights = jax.nn.softplus(split_heads(self.level_weights(t.x), self.config.heads))
        q, k = repeat_heads(t.q, self.config.heads), repeat_heads(t.k, self.config.heads)
        arrays = (position, q, k * t.step[..., None], t.v, t.log_decay, weights[..., :count])
        y, matrices = scan_chunks(step, matrices, arrays, documents)
        if count < self.config.levels:
            y = segments.flag_overflow(y, numbers, position, capacity=1 << (count - 1))
        return y, matrices

    def mixing_flops(self, length: int) -> float:
        return self.levels_for(length) * super().mixing_flops(length)
