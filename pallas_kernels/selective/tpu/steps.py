"""What one grid step does. A state is [state_dim, channels], and every index is static."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

SUBLANES = 8
CHUNK = 32
"""The tokens in a grid step. Their three columns each fit in the lanes of one register."""


class _Chunk:
    """A chunk's inputs in float32. A token's rows and columns broadcast against a state."""

    def __init__(self, u: Any, step: Any, columns: Any, a: Any) -> None:
        self.u, self.step = u[...].astype(jnp.float32), step[...]
        self.columns, self.a, self.x = columns[...], a[...], self.step * self.u

    def b(self, t: int) -> jax.Array:
        return self._column(t)

    def c(self, t: int) -> jax.Array:
        return self._column(CHUNK + t)

    def decay(self, t: int) -> jax.Array:
        return jnp.exp(_row(self.step, t) * self.a + self._column(2 * CHUNK + t))

    def _column(self, index: int) -> jax.Array:
        return self.columns[:, index : index + 1]


def selective_forward(*refs: Any) -> None:
    *inputs, first_ref, y_ref, state_ref = refs[:7]

    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        state_ref[...] = first_ref[...]

    chunk, state, y = _Chunk(*inputs), state_ref[...], []
    for saved_ref in refs[7:]:
        saved_ref[...] = state
    for t in range(CHUNK):
        state = chunk.decay(t) * state + chunk.b(t) * _row(chunk.x, t)
        y.append(_over_state(state * chunk.c(t)))
    y_ref[...] = _stacked(y).astype(y_ref.dtype)
    state_ref[...] = state


def selective_backward(*refs: Any) -> None:
    *inputs, first_ref, dy_ref, d_last_ref = refs[:7]
    du_ref, d_step_ref, d_columns_ref, da_ref, d_state_ref = refs[7:]

    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        d_state_ref[...] = d_last_ref[...]
        da_ref[...] = jnp.zeros_like(da_ref)

    chunk, dy = _Chunk(*inputs), dy_ref[...].astype(jnp.float32)
    d_columns = jnp.zeros_like(chunk.columns)
    lanes = lax.broadcasted_iota(jnp.int32, d_columns.shape, 1)

    state, rebuilt = first_ref[...], []
    for t in range(CHUNK):
        decay = chunk.decay(t)
        decayed = decay * state
        state = decayed + chunk.b(t) * _row(chunk.x, t)
        d_columns = jnp.where(lanes == CHUNK + t, _over_channels(state * _row(dy, t)), d_columns)
        rebuilt.append((decay, decayed))

    d_state, da, dx_rows, d_step_rows = d_state_ref[...], da_ref[...], [], []
    for t, (decay, decayed) in reversed(list(enumerate(rebuilt))):
        d_state += chunk.c(t) * _row(dy, t)
        d_exponent = d_state * decayed
        da += d_exponent * _row(chunk.step, t)
        d_columns = jnp.where(lanes == t, _over_channels(d_state * _row(chunk.x, t)), d_columns)
        dx_rows.append(_over_state(d_state * chunk.b(t)))
        d_step_rows.append(_over_state(d_exponent * chunk.a))
        d_state *= decay

    dx = _stacked(dx_rows[::-1])
    du_ref[...] = (dx * chunk.step).astype(du_ref.dtype)
    d_step_ref[...] = _stacked(d_step_rows[::-1]) + dx * chunk.u
    d_columns_ref[...], da_ref[...], d_state_ref[...] = d_columns, da, d_state


def selective_decode(u: Any, step: Any, columns: Any, a: Any, old: Any, y: Any, new: Any) -> None:
    """Each array but `a` leads with several rows of the batch."""
    b, c, forget = jnp.split(columns[...], 3, axis=2)
    states = jnp.exp(step[...] * a[...] + forget) * old[...] + b * (step[...] * u[...])
    y[...], new[...] = _over_state(states * c), states


def _row(x: jax.Array, t: int) -> jax.Array:
    return x[t : t + 1]


def _over_state(x: jax.Array) -> jax.Array:
    return x.sum(axis=-2, keepdims=True)


def _over_channels(x: jax.Array) -> jax.Array:
    return x.sum(axis=-1, keepdims=True)


def _stacked(rows: list[jax.Array]) -> jax.Array:
    """Selects rows into whole registers first, so that nothing is joined off a tile's edge."""
    shape = SUBLANES, rows[0].shape[1]
    sublanes, tiles = lax.broadcasted_iota(jnp.int32, shape, 0), []
    for start in range(0, len(rows), SUBLANES):
        tile = jnp.broadcast_to(rows[start], shape)
        for i in range(1, SUBLANES):
            tile = jnp.where(sublanes == i, rows[start + i], tile)
        tiles.append(tile)
    return jnp.concatenate(tiles)
