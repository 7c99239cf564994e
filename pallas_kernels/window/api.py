"""The entry point of causal softmax attention, with or without a window."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.core import segments
from pallas_kernels.core.dispatch import Choice, Operation, target_chip
from pallas_kernels.core.precision import check_dtypes
from pallas_kernels.errors import UserError
from pallas_kernels.window.ring import Ring

WINDOW = Operation(
    "pallas_kernels.window",
    fused={"tpu": ("tpu",), "cudnn": ("hopper", "gpu"), "triton": ("gpu", "hopper")},
)
# A ring this short is read whole at every step, so a kernel that skips empty slots gains nothing.
SHORT_RING = 256


class WindowState(NamedTuple):
    """All that window attention remembers. Opaque to callers."""

    ring: Ring
    segment: jax.Array


def init_window_state(
    batch_size: int,
    kv_heads: int,
    head_dim: int,
    *,
    window: int | None,
    max_length: int | None = None,
    value_dim: int | None = None,
    dtype: DTypeLike = jnp.float32,
) -> WindowState:
    """The state before any token. With no window it holds a document of `max_length` tokens."""
    _check_window(window)
    slots = window or max_length
    if slots is None or slots < 1:
        raise UserError("full attention keeps every key, so its state needs a positive max_length")
    keys, values = (
        jnp.zeros((batch_size, kv_heads, slots, n), dtype)
        for n in (head_dim, value_dim or head_dim)
    )
    length, segment = (jnp.zeros(batch_size, jnp.int32) for _ in range(2))
    return WindowState(Ring(keys, values, length), segment)


def window_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    window: int | None,
    state: WindowState | None = None,
    segment_ids: jax.Array | None = None,
    implementation: str = "auto",
    interpret: bool = False,
) -> tuple[jax.Array, WindowState | None]:
    """Causal softmax attention over the last `window` real tokens, scaled by 1/√dim.

    Args:
        q: [batch, time, heads, dim].
        k, v: [batch, time, kv_heads, dim], where kv_heads divides heads. `v` may have any width.
        window: the number of keys, the current one included. None is full attention.
        state: from `init_window_state` or an earlier call. None keeps no state. A document that
            outgrows full attention's state raises, or under `jit` gives NaN.
        segment_ids: [batch, time]. 0 is padding; a change between other ids starts afresh.
        implementation: `auto`, `reference`, `xla`, `tpu`, `cudnn` or `triton`.
        interpret: runs a named fused kernel on the CPU.

    Returns:
        The output [batch, time, heads, v's width], zero at padding, and the new state.
    """
    _check(q, k, v, window, state, segment_ids)
    plain = state is None and segment_ids is None
    slots = None if state is None else state.ring.slots
    choice = choose_window(
        q, k, v, plain=plain, implementation=implementation, interpret=interpret, slots=slots
    )
    backend = WINDOW.run_with(choice)
    ring, segment = state or (None, None)
    rows = documents = None
    if segment_ids is not None:
        rows = segments.arrange(segment_ids, segment)
        q, k, v = map(rows.compact, (q, k, v))
        documents, segment = rows.documents, rows.last_segment

    if ring is None:
        out = backend.attend(q, k, v, documents, window, interpret=interpret)
    else:
        if documents is None:
            documents = jnp.zeros(q.shape[:2], jnp.int32)
        real = documents != segments.PADDING
        position, length = segments.positions(documents, ring.length)
        if q.shape[1] == 1:
            ring = ring.push(k, v, documents)
            out = backend.decode(q, ring, interpret=interpret)
        else:
            k, v, key_documents = ring.prepend_to(k, v, documents)
            out = backend.attend(q, k, v, key_documents, window, interpret=interpret)
            ring = ring.refill(k, v, ring.slots + real.sum(axis=1), length)
        if window is None:
            out = segments.flag_overflow(out, documents, position, ring.slots)
        state = WindowState(ring, segment)  # type: ignore[arg-type]
    return out if rows is None else rows.restore(out), state


def choose_window(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    plain: bool = True,
    implementation: str = "auto",
    interpret: bool = False,
    slots: int | None = None,
) -> Choice:
    """The back end that `window_attention` would use, and why. Needs only shapes and types.

    `plain` says that the call has neither a state nor segment ids. `slots` is the number of keys
    that its state can hold: the window, or `max_length`.
    """
    short_step = q.shape[1] == 1 and slots is not None and slots <= SHORT_RING
    if implementation == "auto" and short_step and target_chip().family in ("hopper", "gpu"):
        return Choice("xla", "a Triton call would split the decoding loop's command buffer")
    case = (q.shape[-1], v.shape[-1], q.dtype.name, plain)
    return WINDOW.choose(implementation, interpret, (q, k, v, plain), case)


def _check_window(window: int | None) -> None:
    if window is not None and not (isinstance(window, int | np.integer) and window >= 1):
        raise UserError(f"window must be a positive integer or None, not {window!r}")


def _check(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    window: int | None,
    state: WindowState | None,
    segment_ids: jax.Array | None,
) -> None:
    _check_window(window)
    if not (
        q.ndim == k.ndim == v.ndim == 4
        and 0 not in (*q.shape, *k.shape, *v.shape)
        and k.shape[:3] == v.shape[:3]
        and (*q.shape[:2], q.shape[3]) == (*k.shape[:2], k.shape[3])
        and q.shape[2] % k.shape[2] == 0
    ):
        raise UserError(
            "q must be [batch, time, heads, dim], and k and v [batch, time, kv_heads, dim] with "
            f"kv_heads dividing heads, none empty; got {q.shape}, {k.shape} and {v.shape}"
        )
    check_dtypes(q, k, v)
    if state is not None:
        batch, _, kv_heads, dim = k.shape
        wanted = (batch, kv_heads, window or state.ring.slots)
        if (state.ring.keys.shape, state.ring.values.shape) != (
            (*wanted, dim),
            (*wanted, v.shape[-1]),
        ):
            raise UserError(
                "the state was made for other shapes; use "
                f"init_window_state({batch}, {kv_heads}, {dim}, window={window})"
            )
    if segment_ids is not None:
        segments.check_segment_ids(segment_ids, q.shape[:2])
