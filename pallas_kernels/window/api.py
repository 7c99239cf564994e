"""The entry point of causal softmax attention, with or without a window."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.core import segments
from pallas_kernels.core.dispatch import Choice, Operation, target_chip
from pallas_kernels.core.precision import check_dtypes
from pallas_kernels.errors import UserError
from pallas_kernels.window.ring import Ring
from pallas_kernels.window.sinks import Sinks, with_sinks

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
    sinks: Sinks | None = None


def init_window_state(
    batch_size: int,
    kv_heads: int,
    head_dim: int,
    *,
    window: int | None,
    max_length: int | None = None,
    value_dim: int | None = None,
    dtype: DTypeLike = jnp.float32,
    sinks: int = 0,
) -> WindowState:
    """The state before any token. With no window it holds a document of `max_length` tokens."""
    _check_window(window, sinks)
    slots = window or max_length
    if slots is None or slots < 1:
        raise UserError("full attention keeps every key, so its state needs a positive max_length")
    keys, values = (
        jnp.zeros((batch_size, kv_heads, slots, n), dtype)
        for n in (head_dim, value_dim or head_dim)
    )
    length, segment = (jnp.zeros(batch_size, jnp.int32) for _ in range(2))
    first = (jnp.zeros((*x.shape[:2], sinks, x.shape[3]), dtype) for x in (keys, values))
    return WindowState(Ring(keys, values, length), segment, Sinks(*first) if sinks else None)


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
    sinks: int = 0,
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
        sinks: how many of a document's first keys stay in view after they leave the window.

    Returns:
        The output [batch, time, heads, v's width], zero at padding, and the new state.
    """
    options: Any = {"implementation": implementation, "interpret": interpret, "sinks": sinks}
    out, _, state = attend(q, k, v, window=window, state=state, segment_ids=segment_ids, **options)
    return out, state


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    window: int | None,
    state: WindowState | None,
    segment_ids: jax.Array | None,
    implementation: str = "auto",
    interpret: bool = False,
    sinks: int = 0,
    totals: bool = False,
) -> tuple[jax.Array, Any, WindowState | None]:
    """`window_attention`. With `totals`, the log of each denominator comes after the output."""
    _check(q, k, v, window, state, segment_ids, sinks)
    plain, totals = state is None and segment_ids is None, totals or sinks > 0
    slots = None if state is None else state.ring.slots
    options: Any = {"implementation": implementation, "interpret": interpret}
    backend = WINDOW.run_with(
        choose_window(q, k, v, plain=plain, slots=slots, sinks=totals, **options)
    )
    options = {"interpret": interpret} | ({"totals": True} if totals else {})
    ring, segment, first = state or (None, None, None)
    rows = documents = None
    if segment_ids is not None:
        rows = segments.arrange(segment_ids, segment)
        q, k, v = map(rows.compact, (q, k, v))
        documents, segment = rows.documents, rows.last_segment

    seen = None if ring is None else ring.length
    if ring is None:
        result = backend.attend(q, k, v, documents, window, **options)
    else:
        result, ring = _continue(backend, options, q, k, v, ring, documents, window)
    out, log_total = result if totals else (result, None)
    if sinks and window:
        out, log_total, first = with_sinks(
            out, log_total, q, k, v, documents, seen, first, sinks, window
        )
    if rows is not None:
        out, log_total = jax.tree.map(rows.restore, (out, log_total))
    return out, log_total, None if ring is None else WindowState(ring, segment, first)  # type: ignore[arg-type]


def _continue(
    backend: Any,
    options: Any,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    ring: Ring,
    documents: Any,
    window: int | None,
) -> tuple[Any, Ring]:
    if documents is None:
        documents = jnp.zeros(q.shape[:2], jnp.int32)
    real = documents != segments.PADDING
    position, length = segments.positions(documents, ring.length)
    if q.shape[1] == 1:
        ring = ring.push(k, v, documents)
        result = backend.decode(q, ring, **options)
    else:
        k, v, key_documents = ring.prepend_to(k, v, documents)
        result = backend.attend(q, k, v, key_documents, window, **options)
        ring = ring.refill(k, v, ring.slots + real.sum(axis=1), length)
    if window is None:
        result = jax.tree.map(
            lambda x: segments.flag_overflow(x, documents, position, ring.slots), result
        )
    return result, ring


def choose_window(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    plain: bool = True,
    implementation: str = "auto",
    interpret: bool = False,
    slots: int | None = None,
    sinks: int = 0,
) -> Choice:
    """The back end that `window_attention` would use, and why. Needs only shapes and types.

    `plain` says that the call has neither a state nor segment ids. `slots` is the number of keys
    that its state can hold: the window, or `max_length`.
    """
    short_step = q.shape[1] == 1 and slots is not None and slots <= SHORT_RING
    if implementation == "auto" and short_step and target_chip().family in ("hopper", "gpu"):
        return Choice("xla", "a Triton call would split the decoding loop's command buffer")
    case = (q.shape[-1], v.shape[-1], q.dtype.name, plain, *[True] * bool(sinks))
    return WINDOW.choose(implementation, interpret, (q, k, v, plain, bool(sinks)), case)


def _check_window(window: int | None, sinks: int) -> None:
    if window is not None and not (isinstance(window, int | np.integer) and window >= 1):
        raise UserError(f"window must be a positive integer or None, not {window!r}")
    if not (isinstance(sinks, int | np.integer) and sinks >= 0):
        raise UserError(f"sinks must be a whole number from 0 up, not {sinks!r}")
    if sinks and window is None:
        raise UserError("full attention keeps every key in view; give a window, or no sinks")


def _check(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    window: int | None,
    state: WindowState | None,
    segment_ids: jax.Array | None,
    sinks: int,
) -> None:
    _check_window(window, sinks)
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
        held = (
            state.ring.keys.shape,
            state.ring.values.shape,
            state.sinks and state.sinks.keys.shape[2],
        )
        if held != ((*wanted, dim), (*wanted, v.shape[-1]), sinks or None):
            raise UserError(
                "the state was made for other shapes; use "
                f"init_window_state({batch}, {kv_heads}, {dim}, window={window}"
                + (f", sinks={sinks})" if sinks else ")")
            )
    if segment_ids is not None:
        segments.check_segment_ids(segment_ids, q.shape[:2])
