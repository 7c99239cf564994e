"""The entry point of linear attention, with or without gates and the delta rule."""

import dataclasses
import functools
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.core import segments
from pallas_kernels.core.candidates import Case
from pallas_kernels.core.decay import gate_documents
from pallas_kernels.core.dispatch import Choice, Operation
from pallas_kernels.core.gradients import with_gradient_of
from pallas_kernels.core.layout import pad_width, repeat_heads
from pallas_kernels.core.precision import check_dtypes
from pallas_kernels.errors import UserError
from pallas_kernels.linear import xla

LINEAR = Operation("pallas_kernels.linear", fused={"tpu": ("tpu",), "triton": ("gpu", "hopper")})


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearCase(Case):
    """A call's sizes, and its rule. `key_heads` is set only if it is fewer than `heads`."""

    heads: int
    key_dim: int
    value_dim: int
    channel_gates: bool = False
    delta: bool = False
    key_heads: int | None = None

    @classmethod
    def of(
        cls, q: jax.Array, v: jax.Array, log_decay: jax.Array | None, strength: jax.Array | None
    ) -> "LinearCase":
        (batch, length, key_heads, key_dim), heads = q.shape, v.shape[2]
        return cls(
            batch=batch,
            length=length,
            dtype=q.dtype.name,
            heads=heads,
            key_dim=key_dim,
            value_dim=v.shape[-1],
            channel_gates=log_decay is not None and len(log_decay.shape) == 4,
            delta=strength is not None,
            key_heads=None if key_heads == heads else key_heads,
        )

    def outline(self) -> tuple:
        q, v = (self.tokens(self.heads, width) for width in (self.key_dim, self.value_dim))
        return q, v, self.channel_gates


class LinearState(NamedTuple):
    """All that linear attention remembers.

    Attributes:
        memory: S, [batch, heads, key_dim, value_dim] in float32.
        segment: [batch]. The id of the last real token, or 0 if there has been none.
    """

    memory: jax.Array
    segment: jax.Array


def init_linear_state(batch_size: int, heads: int, key_dim: int, value_dim: int) -> LinearState:
    """The state before any token."""
    memory = jnp.zeros((batch_size, heads, key_dim, value_dim), jnp.float32)
    return LinearState(memory, jnp.zeros(batch_size, jnp.int32))


def linear_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    state: LinearState | None = None,
    segment_ids: jax.Array | None = None,
    log_decay: jax.Array | None = None,
    strength: jax.Array | None = None,
    implementation: str = "auto",
    interpret: bool = False,
) -> tuple[jax.Array, LinearState | None]:
    """S_t = diag(a_t) S_{t-1} + k_t u_tᵀ and y_t = S_tᵀ q_t, with no scaling and no denominator.

    What is written is u = v; or with `strength` β, the delta rule's u = β (v - (diag(a) S)ᵀ k).
    Differentiable in every array of floats; on a fused back end, once and in reverse mode.

    Args:
        q, k: [batch, time, heads, key_dim], or with fewer heads, which neighbours then share.
        v: [batch, time, heads, value_dim].
        state: from `init_linear_state` or an earlier call. None keeps no state.
        segment_ids: [batch, time]. 0 is padding; a change between other ids starts afresh.
        log_decay: ln a, at most 0. [batch, time, heads] is a gate for each head, and
            [batch, time, heads, key_dim] one for each channel.
        strength: [batch, time, heads]. The rule is stable while β |k|² is between 0 and 2.
        implementation: `auto`, `reference`, `xla`, `tpu` or `triton`.
        interpret: runs a named fused kernel on the CPU.

    Returns:
        The output, shaped like `v` and zero at padding, and the new state.
    """
    if state is not None and not isinstance(state, LinearState):
        raise UserError(f"the state must come from init_linear_state, not be {type(state)}")
    check(q, k, v, state and state.memory, log_decay, strength)  # type: ignore[arg-type]
    attend = LINEAR.bind(run, implementation, interpret, LinearCase.of(q, v, log_decay, strength))
    memory, segment = state or init_linear_state(len(q), v.shape[2], q.shape[3], v.shape[3])
    rows = None
    if segment_ids is not None:
        segments.check_segment_ids(segment_ids, q.shape[:2])
        rows = segments.arrange(segment_ids, segment)
        q, k, v, log_decay, strength = jax.tree.map(rows.compact, (q, k, v, log_decay, strength))
    gate = make_gate(v, log_decay, None if rows is None else rows.documents)
    out, memory = attend(q, k, v, memory, gate, strength)
    if rows is not None:
        out, segment = rows.restore(out), rows.last_segment
    return out, None if state is None else LinearState(memory, segment)


def choose_linear(
    q: jax.Array,
    v: jax.Array,
    *,
    log_decay: jax.Array | None = None,
    strength: jax.Array | None = None,
    implementation: str = "auto",
    interpret: bool = False,
    gradients: bool = False,
) -> Choice:
    """The back end that `linear_attention` would use, and why. Needs only shapes and types.

    `gradients` says whether the call is differentiated.
    """
    case = LinearCase.of(q, v, log_decay, strength)
    return LINEAR.choose(implementation, interpret, case, gradients)


def make_gate(v: jax.Array, log_decay: jax.Array | None, documents: jax.Array | None) -> jax.Array:
    """The one array through which a back end learns of decay, documents and padding."""
    if log_decay is None:
        log_decay = jnp.zeros_like(v[..., 0], jnp.float32)
    elif not isinstance(log_decay, jax.core.Tracer) and (np.asarray(log_decay) > 0).any():
        raise UserError("log_decay is a logarithm of a decay, so it must be at most 0")
    return gate_documents(log_decay, documents)


def run(
    backend: ModuleType, *inputs: Any, interpret: bool = False, **tiles: int
) -> tuple[jax.Array, jax.Array]:
    """`reference.attend` on a back end. One token goes to its `decode`."""
    q, k, v, memory, gate, strength = inputs
    dim = q.shape[-1]
    width = min(width for width in getattr(backend, "KEY_DIMS", [dim]) if width >= dim)
    if width > dim:  # Channels of zeros write nothing and read nothing.
        padded = pad_width(q, width), pad_width(k, width), v, pad_width(memory, width, axis=2)
        out, memory = run(backend, *padded, gate, strength, interpret=interpret, **tiles)
        return out, memory[:, :, :dim]
    if q.shape[1] == 1 or gate.ndim == 4 or not getattr(backend, "SHARES_KEYS", False):
        q, k = repeat_heads(q, v.shape[2]), repeat_heads(k, v.shape[2])
    inputs = q, k, v, jnp.float32(memory), gate, jax.tree.map(jnp.float32, strength)
    if q.shape[1] > 1 or not hasattr(backend, "decode"):
        return backend.attend(*inputs, interpret=interpret, **tiles)
    step = functools.partial(backend.decode, interpret=interpret)
    return (step if backend is xla else with_gradient_of(xla.decode, step))(*inputs)


def check(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    memory: jax.Array | None,
    log_decay: jax.Array | None,
    strength: jax.Array | None,
) -> None:
    """Raises unless the arrays fit one another."""
    if not (q.ndim == v.ndim == 4 and q.shape == k.shape and q.shape[:2] == v.shape[:2]):
        raise UserError(
            "q and k must be [batch, time, heads, key_dim] and v [batch, time, heads, value_dim]; "
            f"got {q.shape}, {k.shape} and {v.shape}"
        )
    if 0 in (*q.shape, *v.shape):
        raise UserError(f"q, k and v must not be empty; got {q.shape} and {v.shape}")
    if v.shape[2] % q.shape[2]:
        raise UserError(f"the {q.shape[2]} heads of q and k must divide the {v.shape[2]} of v")
    check_dtypes(q, k, v)
    by_head, by_channel = v.shape[:3], (*v.shape[:3], q.shape[3])
    if log_decay is not None and np.shape(log_decay) not in (by_head, by_channel):
        raise UserError(
            f"log_decay must be {by_head} for a gate on each head, or {by_channel} for one on "
            f"each channel; got {np.shape(log_decay)}"
        )
    if strength is not None and np.shape(strength) != by_head:
        raise UserError(
            f"strength must be [batch, time, heads], {by_head}; got {np.shape(strength)}"
        )
    wanted = (len(q), *by_channel[2:], v.shape[-1])
    if memory is not None and memory.shape != wanted:
        raise UserError(
            f"the state's memory must be [batch, heads, key_dim, value_dim], {wanted}; "
            f"got {memory.shape}"
        )
