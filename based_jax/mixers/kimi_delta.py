"""Kimi delta attention: the delta rule, with a forget gate on each channel of the keys."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from based_jax.mixers.gated_deltanet import unit
from based_jax.mixers.parts.filtered import empty_histories, filtered
from based_jax.mixers.parts.kernel_choice import KernelChoice, kernel_options
from based_jax.mixers.recurrent import RecurrentMixer
from based_jax.mixers.scalar_decay import Memory
from based_jax.nn import checks
from based_jax.nn.layers import RMSNorm, merge_heads, parameter, split_heads, step_bias
from based_jax.nn.linear import linear_recurrence
from based_jax.nn.parts import Parts


@dataclasses.dataclass(frozen=True, kw_only=True)
class KimiDeltaConfig(KernelChoice):
    """Kimi delta attention. Only `xla` and `reference` take its gates.

    Attributes:
        heads: the number of heads.
        key_dim: the width of a head's queries and keys; that of its values if unset.
        taps: the span of the convolution on queries, keys and values.
        negative_eigenvalues: lets β reach 2, so that a key can also flip what it held.
    """

    heads: int = 16
    key_dim: int | None = None
    taps: int = 4
    negative_eigenvalues: bool = False

    def __post_init__(self) -> None:
        checks.at_least(1, self, "heads", "key_dim", "taps")


class KimiDelta(RecurrentMixer[Memory], kind="kimi_delta", config=KimiDeltaConfig):
    """S_t = (I - β_t k_t k_tᵀ) diag(a_t) S_{t-1} + β_t k_t v_tᵀ, with ln a = -rate·softplus(·).

    Both gates have the rank of a head's values, and that on the output is a sigmoid.
    """

    state_key = "key_dim"
    sequence_parallel = True

    def make_layers(self, config: KimiDeltaConfig, parts: Parts) -> None:
        self.config, heads, width = config, config.heads, parts.width
        self.value_dim = rank = checks.head_width(width, heads)
        self.key_dim = config.key_dim or self.value_dim
        keys = heads * self.key_dim
        sizes = keys, keys, width
        self.query, self.key, self.value = map(parts.project, sizes)
        self.convs = nnx.List([parts.conv(size, config.taps) for size in sizes])
        self.step_down = parts.project(rank, None)
        self.step_up = parts.dense(rank, keys, (None, "heads"))
        self.step_bias = step_bias(parts.rngs, keys)
        rate = jax.random.uniform(parts.rngs.params(), (heads,), jnp.float32, 1, 16)
        self.log_rate = parameter(jnp.log(rate), decayed=False)
        self.strength = parts.project(heads)
        self.gate_down = parts.project(rank, None)
        self.gate_up = parts.dense(rank, width, (None, "heads"), bias=True)
        self.norm = RMSNorm(self.value_dim)
        self.out = parts.output(width)

    def empty_memory(self, batch_size: int, max_length: int | None) -> Memory:
        shape = (batch_size, self.config.heads, self.key_dim, self.value_dim)
        return Memory(empty_histories(self.convs, batch_size), jnp.zeros(shape, jnp.float32))

    def mix(
        self, x: jax.Array, memory: Memory, documents: jax.Array | None
    ) -> tuple[jax.Array, Memory]:
        heads, projected = self.config.heads, (p(x) for p in (self.query, self.key, self.value))
        qkv, histories = filtered(self.convs, projected, memory.histories, documents)
        q, k, v = (split_heads(jax.nn.silu(a), heads) for a in qkv)
        step = jax.nn.softplus(self.step_up(self.step_down(x)) + self.step_bias[...])
        rule: Any = kernel_options(self.config) | {
            "log_decay": -jnp.exp(self.log_rate[...])[:, None] * split_heads(step, heads),
            "strength": jax.nn.sigmoid(self.strength(x)) * (1 + self.config.negative_eigenvalues),
        }
        q = unit(q) * self.key_dim**-0.5
        y, matrices = linear_recurrence(q, unit(k), v, memory.matrices, documents, **rule)
        y = merge_heads(self.norm(y)) * jax.nn.sigmoid(self.gate_up(self.gate_down(x)))
        return self.out(y), Memory(histories, matrices)

    def mixing_flops(self, length: int) -> float:
        return 6 * self.config.heads * self.key_dim * self.value_dim
