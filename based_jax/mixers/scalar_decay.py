"""Linear attention with one data-dependent decay for each head: the rule of Mamba-2."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from based_jax.mixers.attention import AttentionConfig
from based_jax.mixers.parts.filtered import empty_histories, filtered
from based_jax.mixers.parts.kernel_choice import KernelChoice, kernel_options
from based_jax.mixers.recurrent import RecurrentMixer
from based_jax.nn import checks
from based_jax.nn.layers import RMSNorm, head_decays, merge_heads, split_heads
from based_jax.nn.linear import linear_recurrence
from based_jax.nn.parts import Parts


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScalarDecayConfig(KernelChoice):
    """Linear attention with a scalar decay.

    Attributes:
        heads: the number of heads.
        key_dim: the width of a head's queries and keys; that of its values if unset.
        taps: the span of the convolution on queries, keys and values; 1 mixes nothing.
        key_heads: the number of query and key heads, if fewer.
        value_dim: the width of a head's values; the model's width over `heads` if unset.
        norm_epsilon: the ε of the norm on each head's output.
    """

    heads: int = 16
    key_dim: int | None = None
    taps: int = 4
    key_heads: int | None = None
    value_dim: int | None = None
    norm_epsilon: float = 1e-5

    def __post_init__(self) -> None:
        checks.at_least(1, self, "heads", "key_dim", "taps", "key_heads", "value_dim")
        checks.at_least(0, self, "norm_epsilon")
        checks.divides(self, "key_heads", "heads")


class Memory(NamedTuple):
    histories: tuple[jax.Array, ...]
    matrices: Any


class Inputs(NamedTuple):
    """What a rule works from. Each is [batch, time, heads, ...] but `x`. q and k have key heads."""

    x: jax.Array
    q: jax.Array
    k: jax.Array
    v: jax.Array
    step: jax.Array
    log_decay: jax.Array


class ScalarDecay(RecurrentMixer[Memory], kind="scalar_decay", config=ScalarDecayConfig):
    """S_t = a_t S_{t-1} + Δ_t k_t v_tᵀ and y_t = S_tᵀ q_t, where a = exp(-Δ·rate), Δ = softplus(·).

    q, k and v pass a short convolution and SiLU first; each head's output is normalised and gated.
    Gated DeltaNet and log-linear attention keep all that, and replace only `rule`.
    """

    state_key = "key_dim"
    fused = True
    sequence_parallel = True

    @classmethod
    def implied_settings(cls, config: ScalarDecayConfig, width: int) -> dict[str, Any]:
        value_dim = config.value_dim or width // config.heads
        return {"key_heads": config.heads, "key_dim": value_dim, "value_dim": value_dim}

    @classmethod
    def inherited_settings(cls, old: Any) -> dict[str, Any]:
        width = old.head_dim if isinstance(old, AttentionConfig) else None
        return super().inherited_settings(old) | ({"value_dim": width} if width else {})

    @property
    def writes(self) -> int:
        """How many keys and values each token has. They lie side by side within a head."""
        return 1

    def make_layers(self, config: ScalarDecayConfig, parts: Parts) -> None:
        self.config, heads = config, config.heads
        self.value_dim = config.value_dim or checks.head_width(parts.width, heads)
        self.key_dim = config.key_dim or self.value_dim
        keys, inner = (config.key_heads or heads) * self.key_dim, heads * self.value_dim
        sizes = keys, self.writes * keys, self.writes * inner
        self.query, self.key, self.value = map(parts.project, sizes)
        self.convs = nnx.List([parts.conv(size, config.taps) for size in sizes])
        self.step = parts.project(heads)
        self.step_bias, self.log_rate = head_decays(parts.rngs, heads)
        self.gate, self.norm = parts.project(inner), RMSNorm(self.value_dim, config.norm_epsilon)
        self.out = parts.output(inner)

    def empty_memory(self, batch_size: int, max_length: int | None) -> Memory:
        shape = (batch_size, self.config.heads, self.key_dim, self.value_dim)
        return Memory(empty_histories(self.convs, batch_size), jnp.zeros(shape, jnp.float32))

    def mix(
        self, x: jax.Array, memory: Memory, documents: jax.Array | None
    ) -> tuple[jax.Array, Memory]:
        projected = (p(x) for p in (self.query, self.key, self.value))
        qkv, histories = filtered(self.convs, projected, memory.histories, documents)
        heads, (q, k, v) = self.config.heads, map(jax.nn.silu, qkv)
        q, k = (split_heads(a, self.config.key_heads or heads) for a in (q, k))
        v = split_heads(v, heads)
        step = jax.nn.softplus(self.step(x) + self.step_bias[...])
        inputs = Inputs(x, q, k, v, step, -step * jnp.exp(self.log_rate[...]))
        y, matrices = self.rule(inputs, memory.matrices, documents)
        y = merge_heads(self.norm(y)) * jax.nn.silu(self.gate(x))
        return self.out(y), Memory(histories, matrices)

    def rule(self, t: Inputs, matrices: Any, documents: jax.Array | None) -> tuple[jax.Array, Any]:
        v, options = (t.v * t.step[..., None]).astype(t.v.dtype), kernel_options(self.config)
        return linear_recurrence(t.q, t.k, v, matrices, documents, log_decay=t.log_decay, **options)

    def mixing_flops(self, length: int) -> float:
        return (2 + 2 * self.writes) * self.config.heads * self.key_dim * self.value_dim
