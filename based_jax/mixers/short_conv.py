"""A causal depthwise convolution of a few taps: a part of several mixers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from based_jax.layers import parameter, uniform
from based_jax.sharding import per_shard
from pallas_kernels import segments
from pallas_kernels.sequence import preceding_tokens


class ConvState(NamedTuple):
    """The current document's last taps - 1 inputs [batch, taps - 1, channels], oldest first."""

    history: jax.Array
    segment: jax.Array


class ShortConv(nnx.Module):
    """y_t = Σ_j kernel[j] ⊙ u_{t - (taps - 1) + j}: the last tap meets the current token."""

    def __init__(self, channels: int, taps: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.dtype = jnp.dtype(dtype)
        self.kernel = parameter(uniform(rngs, (taps, channels), taps**-0.5), (None, "hidden"))

    def init_state(self, batch_size: int) -> ConvState:
        return _empty(batch_size, self.kernel, self.dtype)

    def __call__(
        self, u: jax.Array, state: ConvState | None, segment_ids: jax.Array | None
    ) -> tuple[jax.Array, ConvState | None]:
        kernel = self.kernel[...]
        if state is None:
            return per_shard(convolve, [u], None, segment_ids, state_before=_edge, kernel=kernel)
        return convolve(u, kernel, state=state, segment_ids=segment_ids)


def _edge(axis: str, u: jax.Array, *, segment_ids: jax.Array | None, kernel: jax.Array) -> Any:
    """The state with which a device starts its stretch of the sequence."""
    (edge,), ids = preceding_tokens([u], segment_ids, len(kernel) - 1, axis)
    return convolve(edge, kernel, state=_empty(len(u), kernel, u.dtype), segment_ids=ids)[1]


def _empty(batch_size: int, kernel: Any, dtype: DTypeLike) -> ConvState:
    taps, channels = kernel.shape
    history = jnp.zeros((batch_size, taps - 1, channels), dtype)
    return ConvState(history, jnp.zeros(batch_size, jnp.int32))


def convolve(
    u: jax.Array, kernel: jax.Array, *, state: ConvState | None, segment_ids: jax.Array | None
) -> tuple[jax.Array, ConvState | None]:
    """Convolves `u` [batch, time, channels] with `kernel` [taps, channels], in float32."""
    length, reach = u.shape[1], len(kernel) - 1
    history, segment = state or _empty(len(u), kernel, u.dtype)

    def taps(x: jax.Array) -> list[jax.Array]:
        return [x[:, j : j + length] for j in range(reach + 1)]

    if segment_ids is None:
        joined = jnp.concatenate([history, u], axis=1)
        y: Any = sum(w * x.astype(jnp.float32) for w, x in zip(kernel, taps(joined), strict=True))
        return y.astype(u.dtype), state and state._replace(history=joined[:, length:])

    segments.check_segment_ids(segment_ids, u.shape[:2])
    rows = segments.arrange(segment_ids, segment)
    joined = jnp.concatenate([history, rows.compact(u)], axis=1)
    documents = jnp.pad(rows.documents, ((0, 0), (reach, 0)))[..., None]
    y = sum(
        w * jnp.where(document == documents[:, reach:], x, 0).astype(jnp.float32)
        for w, x, document in zip(kernel, taps(joined), taps(documents), strict=True)
    )
    if state is not None:
        last = (segment_ids != 0).sum(axis=1)[:, None, None] + jnp.arange(reach)[:, None]
        current = jnp.take_along_axis(documents, last, 1) == documents.max(axis=1, keepdims=True)
        history = jnp.where(current, jnp.take_along_axis(joined, last, 1), 0)
        state = ConvState(history, rows.last_segment)
    return rows.restore(y.astype(u.dtype)), state
