"""Taylor linear attention: global recall from a state of fixed size."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from based_jax.mixers.base import Mixer
from based_jax.nn import checks
from based_jax.nn.axes import per_shard
from based_jax.nn.explicit import on_any_mesh
from based_jax.nn.layers import merge_heads, split_heads
from based_jax.nn.parts import Parts
from based_jax.nn.settings import Affects, setting
from pallas_kernels import init_taylor_state, taylor_attention
from pallas_kernels.errors import UserError
from pallas_kernels.taylor.api import TaylorState
from pallas_kernels.taylor.features import monomial_count
from pallas_kernels.taylor.sequence import preceding_taylor_state

Implementation = Literal["auto", "reference", "xla", "tpu", "hopper", "triton"]
# The paper's sixteen heads have exponents that lie 1 apart.
DECAY_SPAN = 15


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaylorConfig:
    """Taylor linear attention.

    Attributes:
        heads: the number of heads.
        feature_dim: d', the width of a head's queries and keys.
        decay: the paper's decay variant, with a learned gate on each head's output.
        decay_exponent: head h's numerator decays by 1 - 2^(decay_exponent - h·step) a token.
        decay_step: that step. If unset, the heads span the range that the paper's sixteen do, and
            a lone head lies in its middle.
        implementation: the kernel's back end.
        interpret: runs a named fused kernel on the CPU.
        precise: runs a back end's float32 kernels, if any, in a 16-bit model. Seldom needed.
    """

    heads: int = 16
    feature_dim: int = 16
    decay: bool = False
    decay_exponent: float = -3.0
    decay_step: float | None = None
    implementation: Implementation = setting("auto", Affects.NOTHING)
    interpret: bool = setting(False, Affects.NOTHING)
    precise: bool = setting(False, Affects.NOTHING)

    def __post_init__(self) -> None:
        checks.at_least(1, self, "heads", "feature_dim")
        checks.at_least(0, self, "decay_step")
        if not self.decay_exponent < 0:
            raise UserError(f"decay_exponent must be negative, not {self.decay_exponent}")
        if not self.decay:  # So that equal layers have equal configs.
            object.__setattr__(self, "decay_step", None)


class TaylorAttention(Mixer[TaylorState], kind="taylor", config=TaylorConfig):
    """y_i = Σ_{j≤i} κ_ij v_j / Σ_{j≤i} κ_ij, where κ = 1 + s + s²/2 and s = q_i·k_j/√d'."""

    state_key = "feature_dim"
    fused = True
    sequence_parallel = True

    @classmethod
    def unused_settings(cls, config: TaylorConfig) -> list[str]:
        return [] if config.decay else ["decay_exponent", "decay_step"]

    @classmethod
    def implied_settings(cls, config: TaylorConfig, width: int) -> dict[str, Any]:
        return (
            {"decay_step": DECAY_SPAN / (config.heads - 1)}
            if config.decay and config.heads > 1
            else {}
        )

    def make_layers(self, config: TaylorConfig, parts: Parts) -> None:
        self.config = config
        self.value_dim = checks.head_width(parts.width, config.heads)
        self.query = parts.project(config.heads * config.feature_dim)
        self.key = parts.project(config.heads * config.feature_dim)
        self.value = parts.project(parts.width)
        self.gate = parts.project(config.heads) if config.decay else None
        self.out = parts.output(parts.width)

    def init_state(self, batch_size: int, max_length: int | None = None) -> TaylorState:
        heads, feature_dim = self.config.heads, self.config.feature_dim
        return init_taylor_state(batch_size, heads, feature_dim, self.value_dim)

    @on_any_mesh
    def __call__(
        self,
        x: jax.Array,
        state: TaylorState | None = None,
        *,
        segment_ids: jax.Array | None = None,
    ) -> tuple[jax.Array, TaylorState | None]:
        config = self.config
        q, k, v = (split_heads(p(x), config.heads) for p in (self.query, self.key, self.value))
        y, state = per_shard(
            self._attend,
            (q, k, v, self._forgetting(x)),
            state,
            segment_ids,
            state_before=self._state_before,
            numerator_log_decay=log_decay(config),
        )
        if self.gate is not None:
            y *= self.gate(x)[..., None]
        return self.out(merge_heads(y)), state

    def _forgetting(self, x: jax.Array) -> jax.Array | None:
        """The log of a forget gate, [batch, time, heads], for a subclass that has one."""
        return None

    def _attend(self, *tokens: Any, **arguments: Any) -> tuple[jax.Array, Any]:
        config = self.config
        return taylor_attention(
            *tokens[:3],
            log_decay=tokens[3],
            implementation=config.implementation,
            interpret=config.interpret,
            precise=config.precise,
            **arguments,
        )

    def _state_before(self, axis: str, *tokens: Any, **arguments: Any) -> TaylorState:
        batch, length, heads, feature_dim = tokens[0].shape
        empty = init_taylor_state(batch, heads, feature_dim, self.value_dim)
        _, own = self._attend(*tokens, state=empty, **arguments)
        ids, decay = arguments["segment_ids"], arguments["numerator_log_decay"]
        return preceding_taylor_state(own, ids, length, decay, axis, gate=tokens[3])

    def mixing_flops(self, length: int) -> float:
        # The recurrence: one write to the state and one read.
        return 4 * self.paper_state_entries(length)

    def paper_state_entries(self, length: int) -> int:
        return self.config.heads * monomial_count(self.config.feature_dim) * (self.value_dim + 1)


def log_decay(config: TaylorConfig) -> jax.Array | None:
    """ln γ for each head, or None without decay."""
    if not config.decay:
        return None
    if config.decay_step is not None:
        below = config.decay_step * np.arange(config.heads)
    elif config.heads > 1:
        below = np.linspace(0, DECAY_SPAN, config.heads)
    else:
        below = np.array([DECAY_SPAN / 2])
    return jnp.log1p(-jnp.exp2(config.decay_exponent - jnp.asarray(below, jnp.float32)))
