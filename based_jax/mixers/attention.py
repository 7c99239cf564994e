"""Softmax attention with rotary positions, over the whole document or a sliding window."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp

from based_jax.mixers.base import Mixer
from based_jax.mixers.parts.dropped_weights import attend_with_dropout
from based_jax.nn import checks
from based_jax.nn.axes import per_shard
from based_jax.nn.explicit import on_any_mesh
from based_jax.nn.layers import RMSNorm, merge_heads, scaled, split_heads
from based_jax.nn.parts import Parts
from based_jax.nn.rotary import RotaryScaling, rotate
from based_jax.nn.settings import Affects, setting
from based_jax.nn.softmax import padded_to
from pallas_kernels import init_window_state, window_attention
from pallas_kernels.core import segments
from pallas_kernels.core.sequence import preceding_tokens
from pallas_kernels.errors import UserError
from pallas_kernels.window.api import WindowState

Implementation = Literal["auto", "reference", "xla", "tpu", "cudnn", "triton"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """Full causal attention.

    Attributes:
        heads: the number of query heads.
        kv_heads: the number of key and value heads, if fewer.
        rotary_fraction: the share of each head that rotary positions turn; 0 for none.
        rotary_base: the base of the rotary frequencies.
        bias: gives the four projections biases.
        dropout: the rate on the attention weights, in training, which is then quadratic in memory.
        implementation: the kernel's back end.
        interpret: runs a named fused kernel on the CPU.
        head_dim: the width of a head; the model's width over `heads` if unset.
        output_bias: whether the output projection has a bias, if that differs from `bias`.
        qk_norm: normalises each head's query and key, with one gain for all heads.
        norm_across_heads: makes those norms span all heads, with a gain for each channel.
        norm_epsilon: the ε of those norms.
        output_gate: multiplies each head's output by the sigmoid of a projection of the input.
        score_scale: multiplies q·k, in place of one over the root of a head's width.
        rotary_scaling: stretches the positions, as Llama 3.1 and YaRN do.
    """

    heads: int = 16
    kv_heads: int | None = None
    rotary_fraction: float = 1.0
    rotary_base: float = 10_000.0
    bias: bool = False
    dropout: float = setting(0.0, Affects.TRAINING)
    implementation: Implementation = setting("auto", Affects.NOTHING)
    interpret: bool = setting(False, Affects.NOTHING)
    head_dim: int | None = None
    output_bias: bool | None = None
    qk_norm: bool = False
    norm_across_heads: bool = False
    norm_epsilon: float = 1e-5
    output_gate: bool = False
    score_scale: float | None = None
    rotary_scaling: RotaryScaling | None = None

    def __post_init__(self) -> None:
        checks.at_least(1, self, "heads", "kv_heads", "rotary_base", "head_dim")
        checks.at_least(0, self, "norm_epsilon", "score_scale")
        checks.fraction(self, "rotary_fraction")
        checks.below_one(self, "dropout")
        checks.divides(self, "kv_heads", "heads")


@dataclasses.dataclass(frozen=True, kw_only=True)
class WindowConfig(AttentionConfig):
    """Sliding-window attention.

    Attributes:
        window: the number of keys that a query sees, its own included.
        sinks: how many of a document's first keys stay in view after they leave the window.
    """

    window: int = 64
    sinks: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.at_least(1, self, "window")
        checks.at_least(0, self, "sinks")
        if self.sinks and self.dropout:
            raise UserError("a window with sinks has no dropout on its weights; set it to 0")


class Attention(Mixer[WindowState], kind="attention", config=AttentionConfig):
    """y_i = Σ_j softmax_j(q_i·k_j/√d) v_j over the keys j ≤ i. Its state grows."""

    state_key = "kv_heads"
    state_rank = 2
    fused = True

    @classmethod
    def implied_settings(cls, config: AttentionConfig, width: int) -> dict[str, Any]:
        head_dim = config.head_dim or width // config.heads
        return {
            "kv_heads": config.heads,
            "head_dim": head_dim,
            "output_bias": config.bias,
            "score_scale": head_dim**-0.5,
        }

    @classmethod
    def unused_settings(cls, config: AttentionConfig) -> list[str]:
        unused = [] if config.rotary_fraction else ["rotary_base", "rotary_scaling"]
        return unused if config.qk_norm else [*unused, "norm_epsilon", "norm_across_heads"]

    @classmethod
    def inherited_settings(cls, old: Any) -> dict[str, Any]:
        if not isinstance(old, AttentionConfig):
            return super().inherited_settings(old)
        return {key.name: getattr(old, key.name) for key in dataclasses.fields(AttentionConfig)}

    def grow_state(self, state: WindowState, wanted: WindowState) -> WindowState:
        return padded_to(state, wanted)

    def make_layers(self, config: AttentionConfig, parts: Parts) -> None:
        self.config, self.takes_key = config, config.dropout > 0
        self.window = config.window if isinstance(config, WindowConfig) else None
        self.sinks = config.sinks if isinstance(config, WindowConfig) else 0
        self.kv_heads = config.kv_heads or config.heads
        self.head_dim = config.head_dim or checks.head_width(parts.width, config.heads)
        self.rotary_dim = int(config.rotary_fraction * self.head_dim)
        if self.rotary_dim + self.rotary_dim % 2 > self.head_dim:
            raise UserError(
                f"rotary positions turn pairs, but a head is {self.head_dim} wide; "
                "change heads or lower rotary_fraction"
            )
        inner = config.heads * self.head_dim
        self.query = parts.project(inner, bias=config.bias)
        self.key = parts.project(self.kv_heads * self.head_dim, bias=config.bias)
        self.value = parts.project(self.kv_heads * self.head_dim, bias=config.bias)
        output_bias = config.bias if config.output_bias is None else config.output_bias
        self.out = parts.output(inner, bias=output_bias)
        if config.qk_norm:
            spans = (config.heads, self.kv_heads) if config.norm_across_heads else (1, 1)
            self.query_norm = RMSNorm(spans[0] * self.head_dim, config.norm_epsilon)
            self.key_norm = RMSNorm(spans[1] * self.head_dim, config.norm_epsilon)
        if config.output_gate:
            self.gate = parts.project(inner, bias=config.bias)

    def init_state(self, batch_size: int, max_length: int | None = None) -> WindowState:
        return init_window_state(
            batch_size,
            self.kv_heads,
            self.head_dim,
            window=self.window,
            max_length=max_length,
            dtype=self.out.dtype,
            sinks=self.sinks,
        )

    @on_any_mesh
    def __call__(
        self,
        x: jax.Array,
        state: WindowState | None = None,
        *,
        segment_ids: jax.Array | None = None,
        key: jax.Array | None = None,
    ) -> tuple[jax.Array, WindowState | None]:
        q, k, v = self._heads(x)
        if key is not None and state is None:
            q, k = self._rotated(q, k, None, segment_ids)
            y = attend_with_dropout(q, k, v, segment_ids, self.window, self.config.dropout, key)
            return self._output(x, y), None
        # A document's first keys may lie any number of devices back.
        before = self._state_before if self.sequence_parallel and not self.sinks else None
        y, state = per_shard(
            self._attend, (q, k, v), state, segment_ids, state_before=before, **self._per_head()
        )
        return self._output(x, y), state

    def _heads(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        q = split_heads(self.query(x), self.config.heads)
        k, v = (split_heads(p(x), self.kv_heads) for p in (self.key, self.value))
        if self.config.qk_norm and self.config.norm_across_heads:
            q = self.query_norm(merge_heads(q)).reshape(q.shape)
            k = self.key_norm(merge_heads(k)).reshape(k.shape)
        elif self.config.qk_norm:
            q, k = self.query_norm(q), self.key_norm(k)
        if self.config.score_scale is not None:  # The kernels divide by the root.
            q = scaled(q, self.config.score_scale * self.head_dim**0.5)
        return q.astype(v.dtype), k.astype(v.dtype), v

    def _output(self, x: jax.Array, y: jax.Array) -> jax.Array:
        y = merge_heads(y)
        return self.out(y * jax.nn.sigmoid(self.gate(x)) if self.config.output_gate else y)

    def _per_head(self) -> dict[str, jax.Array]:
        """Weights, [..., heads], that a subclass's `attend_rotated` takes."""
        return {}

    def _attend(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        state: Any,
        segment_ids: jax.Array | None,
        **weights: jax.Array,
    ) -> tuple[jax.Array, Any]:
        q, k = self._rotated(q, k, state, segment_ids)
        return self.attend_rotated(q, k, v, state, segment_ids, **weights)

    def _rotated(
        self, q: jax.Array, k: jax.Array, state: Any, segment_ids: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        if segment_ids is not None:
            segments.check_segment_ids(segment_ids, q.shape[:2])
        if self.rotary_dim:
            carried = (
                (state.ring.length, state.segment) if state else (jnp.zeros(1, jnp.int32), None)
            )
            position, *_ = segments.positions_in_place(segment_ids, q.shape[1], *carried)
            turning = self.rotary_dim, self.config.rotary_base, self.config.rotary_scaling
            q, k = (rotate(a, position, *turning) for a in (q, k))
        return q, k

    def attend_rotated(
        self, q: jax.Array, k: jax.Array, v: jax.Array, state: Any, segment_ids: jax.Array | None
    ) -> tuple[jax.Array, Any]:
        return window_attention(
            q,
            k,
            v,
            window=self.window,
            state=state,
            segment_ids=segment_ids,
            implementation=self.config.implementation,
            interpret=self.config.interpret,
            sinks=self.sinks,
        )

    def _state_before(
        self, axis: str, *qkv: jax.Array, segment_ids: jax.Array | None
    ) -> WindowState:
        """Positions restart at the edge, which is harmless: rotary scores see only distances."""
        assert self.window is not None
        (q, k, v), ids = preceding_tokens(qkv, segment_ids, self.window - 1, axis)
        empty = init_window_state(len(k), *k.shape[2:], window=self.window, dtype=k.dtype)
        return self._attend(q, k, v, state=empty, segment_ids=ids)[1]

    def mixing_flops(self, length: int) -> float:
        keys = min((self.window or length) + self.sinks, (length + 1) / 2)
        return 4 * keys * self.config.heads * self.head_dim

    def paper_state_entries(self, length: int) -> int:
        return 2 * min(length, (self.window or length) + self.sinks) * self.kv_heads * self.head_dim


class WindowAttention(Attention, kind="window", config=WindowConfig):
    """`Attention` over the last `window` tokens. Its state is a ring of fixed size."""

    state_key = "window"
    state_rank = 1
    sequence_parallel = True
