"""Softmax attention with a Canon layer on its queries, keys and values (Allen-Zhu, 2025)."""

import dataclasses
from typing import Any

import jax
from flax import nnx

from based_jax.mixers.attention import AttentionConfig, Implementation
from based_jax.mixers.parts.filtered import empty_histories, filtered
from based_jax.mixers.recurrent import RecurrentMixer
from based_jax.nn import checks, softmax
from based_jax.nn.layers import merge_heads, split_heads
from based_jax.nn.parts import Parts
from based_jax.nn.settings import Affects, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class CanonAttentionConfig:
    """Attention with Canon-B. The block `canon` has the other three places.

    Attributes:
        heads: the number of query heads.
        kv_heads: the number of key and value heads, if fewer.
        window: the number of keys that a query sees; all if unset.
        taps: the span of the filters.
        rotary_base: the base of the rotary frequencies; unset for no positions.
        implementation: the kernel's back end.
        interpret: runs a named fused kernel on the CPU.
    """

    heads: int = 16
    kv_heads: int | None = None
    window: int | None = None
    taps: int = 4
    rotary_base: float | None = 10_000.0
    implementation: Implementation = setting("auto", Affects.NOTHING)
    interpret: bool = setting(False, Affects.NOTHING)

    def __post_init__(self) -> None:
        checks.at_least(1, self, "heads", "kv_heads", "window", "taps", "rotary_base")
        checks.divides(self, "kv_heads", "heads")


class CanonAttention(RecurrentMixer[tuple], kind="canon_attention", config=CanonAttentionConfig):
    """Attention on u + conv(u), for each u of the queries, keys and values."""

    state_rank = 2
    fused = True

    @classmethod
    def state_key_for(cls, config: CanonAttentionConfig) -> str:
        return "window" if config.window else "kv_heads"

    @classmethod
    def inherited_settings(cls, old: Any) -> dict[str, Any]:
        if not isinstance(old, AttentionConfig):
            return super().inherited_settings(old)
        base = old.rotary_base if old.rotary_fraction else None
        return {"heads": old.heads, "kv_heads": old.kv_heads, "rotary_base": base}

    def make_layers(self, config: CanonAttentionConfig, parts: Parts) -> None:
        self.config, self.kv_heads = config, config.kv_heads or config.heads
        self.head_dim = checks.head_width(parts.width, config.heads)
        sizes = parts.width, *[self.kv_heads * self.head_dim] * 2
        self.query, self.key, self.value = map(parts.project, sizes)
        self.convs = nnx.List([parts.conv(size, config.taps) for size in sizes])
        self.out = parts.output(parts.width)

    def empty_memory(self, batch_size: int, max_length: int | None) -> tuple:
        sizes = batch_size, self.kv_heads, self.head_dim, max_length
        cache = softmax.empty_cache(*sizes, window=self.config.window, dtype=self.out.dtype)
        return empty_histories(self.convs, batch_size), cache

    def mix(self, x: jax.Array, memory: tuple, documents: jax.Array | None) -> tuple[Any, tuple]:
        histories, cache = memory
        projected = self.query(x), self.key(x), self.value(x)
        near, histories = filtered(self.convs, projected, histories, documents)
        sums = (u + more for u, more in zip(projected, near, strict=True))
        q, k, v = (split_heads(u, u.shape[-1] // self.head_dim) for u in sums)
        keys = "window", "rotary_base", "implementation", "interpret"
        options = {key: getattr(self.config, key) for key in keys}
        y, cache = softmax.attention(q, k, v, cache, documents, **options)
        return self.out(merge_heads(y)), (histories, cache)

    def mixing_flops(self, length: int) -> float:
        keys = min(self.config.window or length, (length + 1) / 2)
        return 4 * keys * self.config.heads * self.head_dim
