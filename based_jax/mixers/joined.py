"""An exact window, and Taylor attention over what has left it, on one scale."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from based_jax.mixers.attention import Attention, WindowConfig
from based_jax.nn import checks
from based_jax.nn.layers import parameter
from based_jax.nn.parts import Parts
from pallas_kernels import init_linear_state, init_taylor_state, linear_attention, taylor_attention
from pallas_kernels.core import segments
from pallas_kernels.core.layout import pad_time, repeat_heads
from pallas_kernels.core.precision import einsum_for
from pallas_kernels.errors import UserError
from pallas_kernels.taylor.features import monomial_count
from pallas_kernels.window import api as window


@dataclasses.dataclass(frozen=True, kw_only=True)
class JoinedConfig(WindowConfig):
    """A window joined to Taylor attention.

    Attributes:
        feature_dim: d', the width to which a learned map brings queries and keys for Taylor.
        subtract_mean: adds only what the Taylor weights pick out of the far values, beyond their
            plain mean. That mean says nothing of any one key, and costs a hybrid its recall.
    """

    sinks: int = 4
    feature_dim: int = 16
    subtract_mean: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.at_least(1, self, "feature_dim")
        if self.dropout:
            raise UserError("the joined layer has no dropout on its weights; set it to 0")


class JoinedState(NamedTuple):
    """A window's state, and for each key-value head the sums over the keys that have left it."""

    ring: Any
    segment: jax.Array
    sinks: Any
    key_sum: Any
    taylor: Any


class JoinedAttention(Attention, kind="joined", config=JoinedConfig):
    """Key j has the weight exp(q·k_j/√d) in the window or among the sinks, and otherwise

        exp(q·m/√d + b) (1 + s + s²/2),  s = (A q)·(B (k_j - m_j))/√d',

    where m is the mean of the keys that have left, and m_j was that mean when key j did. A softmax
    ignores what all its scores share, so it is m that puts the two kinds of weight on one scale.
    The output is the window's, plus the far keys' share of the weight times the difference between
    their weighted mean value and their plain one.
    """

    state_key = "window"
    state_rank = 1
    fused = False

    config: JoinedConfig

    def make_layers(self, config: Any, parts: Parts) -> None:
        super().make_layers(config, parts)
        # Content is matched over long distances in the coordinates that turn least.
        half = -(-self.rotary_dim // 2)
        slowness = np.r_[np.tile(np.arange(half), 2), np.full(self.head_dim - 2 * half, half)]
        first = np.eye(self.head_dim, config.feature_dim)[
            np.argsort(np.argsort(-slowness, stable=True))
        ]
        # So s starts as softmax's own score, over those coordinates.
        first *= (config.feature_dim / self.head_dim) ** 0.25
        self.query_map, self.key_map = (
            parameter(jnp.tile(first[..., None], n), (None, None, "heads"), decayed=False)
            for n in (config.heads, self.kv_heads)
        )
        self.taylor_bias = parameter(jnp.zeros(config.heads), decayed=False)

    def init_state(self, batch_size: int, max_length: int | None = None) -> Any:
        sizes = batch_size, self.kv_heads
        return JoinedState(
            *super().init_state(batch_size, max_length),
            init_linear_state(*sizes, 1, (1 + self.config.subtract_mean) * self.head_dim),
            init_taylor_state(*sizes, self.config.feature_dim, self.head_dim + 2),
        )

    def _per_head(self) -> dict[str, jax.Array]:
        return {name: getattr(self, name)[...] for name in ("query_map", "key_map", "taylor_bias")}

    def attend_rotated(
        self, q: jax.Array, k: jax.Array, v: jax.Array, state: Any, segment_ids: Any, **weights: Any
    ) -> tuple[jax.Array, Any]:
        near, near_total, recent = window.attend(
            *(q, k, v),
            window=self.window,
            state=state and window.WindowState(*state[:3]),
            segment_ids=segment_ids,
            implementation=self.config.implementation,
            interpret=self.config.interpret,
            sinks=self.sinks,
            totals=True,
        )
        k, v, position = self._leaving(k, v, state, segment_ids)
        count = jnp.maximum(position + 1 - self.config.window - self.sinks, 0)[..., None, None]
        k, v = (jnp.where(count > 0, x, 0) for x in (k, v))
        one = jnp.ones_like(k[..., :1])
        total, key_sum = linear_attention(
            one,
            one,
            jnp.concatenate([k, v], -1) if self.config.subtract_mean else k,
            state=state and state.key_sum,
            segment_ids=segment_ids,
            implementation="xla",
        )
        means = total.astype(jnp.float32) / jnp.maximum(count, 1)
        mean, mean_value = jnp.split(means, [self.head_dim], axis=-1)
        marks = one * (count > 0), one * (position == 0)[..., None, None]
        sums, taylor = self._taylor(
            q, k - mean, jnp.concatenate([v, *marks], -1), state, segment_ids, weights
        )

        # The op divides by a denominator of its own. The first token's key is zero, so its weight
        # is 1, and its mark tells by how much.
        left, first = (jnp.where(count > 0, x, 1) for x in (sums[..., -2:-1], sums[..., -1:]))
        level = (q * repeat_heads(mean, q.shape[2])).sum(-1) * self.head_dim**-0.5
        odds = (level + weights["taylor_bias"] - near_total)[..., None] + jnp.log(left / first)
        share = jnp.where(count > 0, jax.nn.sigmoid(odds), 0)
        baseline = repeat_heads(mean_value, q.shape[2]) if self.config.subtract_mean else near
        out = near + share * (sums[..., :-2] / left - baseline)
        return out.astype(q.dtype), recent and JoinedState(*recent, key_sum, taylor)

    def _leaving(self, k: jax.Array, v: jax.Array, state: Any, segment_ids: Any) -> Any:
        """At each token, the key and value that it pushes out of the window, and its position."""
        batch, length = k.shape[:2]
        rows = (
            None if segment_ids is None else segments.arrange(segment_ids, state and state.segment)
        )
        if rows is not None:
            k, v = map(rows.compact, (k, v))
        documents = jnp.zeros((batch, length), jnp.int32) if rows is None else rows.documents
        position, _ = segments.positions(
            documents, state.ring.length if state else jnp.zeros(batch, jnp.int32)
        )
        if state is None:
            k, v = (
                pad_time(x, 0, before=min(self.config.window, length))[:, :length] for x in (k, v)
            )
        else:
            k, v = state.ring.leaving(k, v)
        return (k, v, position) if rows is None else tuple(map(rows.restore, (k, v, position)))

    def _taylor(
        self, q: jax.Array, k: jax.Array, v: jax.Array, state: Any, ids: Any, weights: Any
    ) -> Any:
        """The op has a state for each query head. Those of a group are equal, so one is kept."""
        einsum, group = einsum_for(v.dtype), q.shape[2] // k.shape[2]

        def by_heads(change: Any, taylor: Any) -> Any:
            return taylor and taylor._replace(moments=jax.tree.map(change, taylor.moments))

        q, k = (
            einsum("bthd,dfh->bthf", x.astype(v.dtype), weights[name].astype(v.dtype)).astype(
                v.dtype
            )
            for x, name in ((q, "query_map"), (k, "key_map"))
        )
        sums, taylor = taylor_attention(
            *(q, k.repeat(group, axis=2), v.repeat(group, axis=2)),
            state=by_heads(lambda x: x.repeat(group, axis=1), state and state.taylor),
            segment_ids=ids,
            implementation=self.config.implementation,
            interpret=self.config.interpret,
        )
        return sums.astype(jnp.float32), by_heads(lambda x: x[:, ::group], taylor)

    def mixing_flops(self, length: int) -> float:
        features = monomial_count(self.config.feature_dim)
        return super().mixing_flops(length) + 4 * self.config.heads * features * (self.head_dim + 2)

    def paper_state_entries(self, length: int) -> Any:
        return None
