"""The small problem that a Taylor back end must solve before `auto` trusts it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.core import comparison
from pallas_kernels.taylor.api import TaylorState, init_taylor_state, taylor_attention
from pallas_kernels.taylor.features import Moments

BATCH, HEADS, EARLIER_TOKENS = 3, 2, 40
LOG_DECAY = np.array([-0.1, -0.001], np.float32)


def find_failure(
    name: str, dim: int, value_dim: int, dtype: str, precise: bool, gated: bool = False
) -> str | None:
    """What the back end gets wrong, if anything."""
    errors = measure_errors(name, "xla", dim, value_dim, dtype, precise, gated)
    return comparison.describe_failure(errors, dtype)


def measure_errors(
    name: str,
    trusted: str,
    dim: int,
    value_dim: int,
    dtype: str,
    precise: bool,
    gated: bool = False,
    *,
    interpret: bool = False,
    length: int = comparison.LENGTH,
) -> comparison.Errors:
    """One back end's errors against another: in a plain call, after a state, and in decoding.

    If `gated`, each has a forget gate, in place of the constant decay.
    """
    tokens = _tokens(EARLIER_TOKENS + length, dim, value_dim, dtype, correlated=precise)
    if gated:
        tokens["log_decay"] = _gate(EARLIER_TOKENS + length)

    def cut(start: int, count: int) -> dict[str, Any]:
        return {key: x[:, start : start + count] for key, x in tokens.items()}

    remember = jax.jit(functools.partial(taylor_attention, implementation="xla", precise=True))
    state: Any
    _, state = remember(
        **cut(0, EARLIER_TOKENS), state=init_taylor_state(BATCH, HEADS, dim, value_dim)
    )
    sums, whole = _by_feature(state.moments), cut(EARLIER_TOKENS, length)
    # Its gradient is judged whole. One block of it is mostly a single sum, which may nearly cancel.
    sums["denominator"] = state.moments.denominator[:, None]
    calls: dict[str, tuple] = {
        "a plain call": (dict(whole), {"segment_ids": None}),
        "a call with state": (whole | sums, {"segment_ids": comparison.sample_segments(length)}),
        "decoding": (cut(EARLIER_TOKENS, 1) | sums, {"segment_ids": comparison.STEP_SEGMENTS}),
    }
    # So is the gate's, which for a slow head drifts through zero: there even XLA is 2% out.
    for inputs, _ in calls.values() if gated else ():
        inputs["log_decay"] = inputs["log_decay"].reshape(BATCH, 1, -1, HEADS).swapaxes(2, 3)
    return comparison.compare_calls(
        _attend, calls, trusted, implementation=name, interpret=interpret, precise=precise
    )


def _tokens(length: int, dim: int, value_dim: int, dtype: str, correlated: bool) -> dict[str, Any]:
    """If `correlated`, the last head's features cancel, which only a precise kernel survives."""
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((BATCH, length, HEADS, n)) for n in (dim, dim, value_dim))
    if correlated and dim > 1:
        mean = rng.standard_normal(dim)
        q[:, :, -1] = 3 * (q[:, :, -1] - (q[:, :, -1] @ mean)[..., None] * mean / (mean @ mean))
        k[:, :, -1] = 3 * mean + k[:, :, -1] / 3
    return {"q": q.astype(dtype), "k": k.astype(dtype), "v": v.astype(dtype)}


def _gate(length: int) -> np.ndarray:
    """The first head forgets within a chunk, and now and then everything. The second is slow."""
    rng = np.random.default_rng(1)
    gate = rng.exponential(size=(BATCH, length, HEADS)) * LOG_DECAY
    gate[:, 29::97, 0] = -1e4
    return gate.astype(np.float32)


def _attend(inputs: dict[str, Any], segment_ids: Any, **options: Any) -> dict[str, Any]:
    q, k, v = inputs["q"], inputs["k"], inputs["v"]
    options["log_decay"] = inputs["log_decay"][:, 0].mT if "log_decay" in inputs else None
    if segment_ids is None:
        return {"out": taylor_attention(q, k, v, **options)[0]}
    moments = Moments(inputs["numerator"].swapaxes(1, 2), inputs["denominator"][:, 0])
    constant = None if "log_decay" in inputs else LOG_DECAY
    constants: Any = {"numerator_log_decay": constant, "segment_ids": segment_ids}
    state: Any = TaylorState(moments, jnp.ones(BATCH, jnp.int32))
    out, state = taylor_attention(q, k, v, state=state, **constants, **options)
    return {"out": out} | {f"the new {key}": x for key, x in _by_feature(state.moments).items()}


def _by_feature(moments: Moments) -> dict[str, jax.Array]:
    """With features in the place of time, so that each block of them is judged apart."""
    return {key: x.swapaxes(1, 2) for key, x in moments._asdict().items()}
