"""Sequence parallelism for Taylor attention: one state travels from each device."""

import jax
import jax.numpy as jnp

from pallas_kernels.core import segments
from pallas_kernels.taylor.api import TaylorState
from pallas_kernels.taylor.features import Moments


def preceding_taylor_state(
    own: TaylorState,
    segment_ids: jax.Array | None,
    length: int,
    log_decay: jax.Array | None,
    axis: str,
    gate: jax.Array | None = None,
) -> TaylorState:
    """Joins the earlier stretches, given the state that this one leaves when it starts empty.

    (a₁, S₁) and then (a₂, S₂) is (a₁a₂, a₂S₁ + S₂), where a is the decay over a stretch's real
    tokens, or 0 if a document starts in it. `log_decay` and `gate` are what `taylor_attention`
    takes as `numerator_log_decay` and `log_decay`.
    """
    ids = jnp.ones((len(own.segment), length), jnp.int32) if segment_ids is None else segment_ids
    count = (ids != 0).sum(axis=1)
    unbroken = segments.arrange(ids).documents.max(axis=1) <= 0
    if gate is not None:
        gate = jnp.where((ids != 0)[..., None], gate, 0).sum(axis=1, dtype=jnp.float32)
    stretches = jax.lax.all_gather((own, count, unbroken, gate), axis)

    def join(before: TaylorState, inputs: tuple) -> tuple[TaylorState, None]:
        device, (stretch, count, unbroken, gate) = inputs
        counts = (device < jax.lax.axis_index(axis)) & (count > 0)
        continues = unbroken & ((before.segment == 0) | (before.segment == stretch.segment))
        keep, add = (~counts | continues)[:, None, None], counts[:, None, None]
        if gate is not None:
            keep *= jnp.exp(jnp.where(add, gate[..., None], 0))
        decay = (
            1 if log_decay is None else jnp.exp(log_decay[:, None] * (add * count[:, None, None]))
        )
        old, new = before.moments, stretch.moments
        moments = Moments(
            (keep * decay)[..., None] * old.numerator + add[..., None] * new.numerator,
            keep * old.denominator + add * new.denominator,
        )
        return TaylorState(moments, jnp.where(counts, stretch.segment, before.segment)), None

    devices = jnp.arange(jax.lax.axis_size(axis))
    return jax.lax.scan(join, jax.tree.map(jnp.zeros_like, own), (devices, stretches))[0]
