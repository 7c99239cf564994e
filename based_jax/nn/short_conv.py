"""A causal depthwise convolution of a few taps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from based_jax.nn.axes import per_shard
from based_jax.nn.layers import parameter, uniform
from pallas_kernels.core import segments
from pallas_kernels.core.layout import pad_time
from pallas_kernels.core.sequence import preceding_tokens
from pallas_kernels.errors import UserError


class ConvState(NamedTuple):
    """The current document's last taps - 1 inputs [batch, taps - 1, channels], oldest first."""

    history: jax.Array
    segment: jax.Array


class ShortConv(nnx.Module):
    """y_t = Σ_j kernel[j] ⊙ u_{t - (taps - 1) + j}: the last tap meets the current token."""

    def __init__(
        self, channels: int, taps: int, *, bias: bool = False, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        if min(channels, taps) < 1:
            raise UserError(f"channels and taps must be at least 1, not {channels} and {taps}")
        self.dtype, bound = jnp.dtype(dtype), taps**-0.5
        self.kernel = parameter(uniform(rngs, (taps, channels), bound), (None, "hidden"))
        self.bias = parameter(uniform(rngs, (channels,), bound), decayed=False) if bias else None

    def init_state(self, batch_size: int) -> ConvState:
        """The state that `__call__` starts from."""
        return _empty(batch_size, self.kernel, self.dtype)

    def empty_history(self, batch_size: int) -> jax.Array:
        """The history that `over` starts from."""
        return self.init_state(batch_size).history

    def __call__(
        self, u: jax.Array, state: ConvState | None = None, *, segment_ids: jax.Array | None = None
    ) -> tuple[jax.Array, ConvState | None]:
        """Filters `u` [batch, time, channels], by a mixer's own convention."""
        kernel = self.kernel[...]
        if state is None:
            y, _ = per_shard(_convolve, [u], None, segment_ids, state_before=_edge, kernel=kernel)
        else:
            y, state = _convolve(u, kernel, state=state, segment_ids=segment_ids)
        return self._biased(y), state

    def over(
        self, u: jax.Array, history: jax.Array, documents: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """The same inside `RecurrentMixer.mix`: the filtered `u`, and the next history."""
        y, new = convolve_documents(u, self.kernel[...], history, documents)
        return self._biased(y), new.astype(history.dtype)

    def _biased(self, y: jax.Array) -> jax.Array:
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


@jax.checkpoint  # Or the backward pass would keep a shifted copy of `u` for each tap.
def convolve_documents(
    u: jax.Array, kernel: jax.Array, history: jax.Array, documents: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """`u` [batch, time, channels] with `kernel` [taps, channels], summed in float32."""
    length, reach = u.shape[1], len(kernel) - 1
    # Never joined to its history, which would write the whole of `u` out again.
    pairs = ((pad_time(u, 0, 0, reach - j), pad_time(history[:, j:], length)) for j in range(reach))
    inputs = [new[:, :length] + old[:, :length] for new, old in pairs] + [u]
    if documents is None:
        history = jnp.concatenate([history, u[:, max(length - reach, 0) :]], axis=1)
        history = history[:, history.shape[1] - reach :]
    else:
        numbers = jnp.pad(documents, ((0, 0), (reach, 0)))[..., None]
        same = [numbers[:, j : j + length] == numbers[:, reach:] for j in range(reach + 1)]
        inputs = [jnp.where(mask, x, 0) for mask, x in zip(same, inputs, strict=True)]
        count = (documents != segments.PADDING).sum(axis=1)
        last = count[:, None, None] + jnp.arange(reach)[:, None]
        current = jnp.take_along_axis(numbers, last, 1) == numbers.max(axis=1, keepdims=True)
        old = jnp.take_along_axis(history, last, 1, mode="clip")
        new = jnp.take_along_axis(u, jnp.maximum(last - reach, 0), 1, mode="clip")
        history = jnp.where(current, jnp.where(last < reach, old, new), 0)
    y: Any = sum(w * x.astype(jnp.float32) for w, x in zip(kernel, inputs, strict=True))
    return y.astype(u.dtype), history


def _convolve(
    u: jax.Array, kernel: jax.Array, *, state: ConvState | None, segment_ids: jax.Array | None
) -> tuple[jax.Array, ConvState | None]:
    history, segment = state or _empty(len(u), kernel, u.dtype)
    if segment_ids is None:
        y, history = convolve_documents(u, kernel, history, None)
    else:
        segments.check_segment_ids(segment_ids, u.shape[:2])
        rows = segments.arrange(segment_ids, segment)
        y, history = convolve_documents(rows.compact(u), kernel, history, rows.documents)
        y, segment = rows.restore(y), rows.last_segment
    return y, None if state is None else ConvState(history, segment)


def _edge(axis: str, u: jax.Array, *, segment_ids: jax.Array | None, kernel: jax.Array) -> Any:
    """The state with which a device starts its stretch of the sequence."""
    (edge,), ids = preceding_tokens([u], segment_ids, len(kernel) - 1, axis)
    return _convolve(edge, kernel, state=_empty(len(u), kernel, u.dtype), segment_ids=ids)[1]


def _empty(batch_size: int, kernel: Any, dtype: DTypeLike) -> ConvState:
    taps, channels = kernel.shape
    history = jnp.zeros((batch_size, taps - 1, channels), dtype)
    return ConvState(history, jnp.zeros(batch_size, jnp.int32))
