"""The small problem that a window back end must solve before `auto` trusts it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.core import comparison
from pallas_kernels.window.api import WindowState, attend
from pallas_kernels.window.ring import Ring

BATCH, HEADS, KV_HEADS, WINDOW = 3, 2, 1, 64
# The tokens that each row's state has seen. The first ring has wrapped, and the second is not full.
SEEN = (100, 40, 70)


def find_failure(
    name: str, dim: int, value_dim: int, dtype: str, plain: bool, sinks: bool = False
) -> str | None:
    """What the back end gets wrong, if anything."""
    errors = measure_errors(name, "xla", dim, value_dim, dtype, plain, sinks)
    return comparison.describe_failure(errors, dtype)


def measure_errors(
    name: str,
    trusted: str,
    dim: int,
    value_dim: int,
    dtype: str,
    plain: bool,
    sinks: bool = False,
    *,
    interpret: bool = False,
    length: int = comparison.LENGTH,
) -> comparison.Errors:
    """One back end's errors against another; unless `plain`, with state, documents and decoding."""

    def tokens(length: int) -> dict[str, tuple]:
        tails = {"q": (HEADS, dim), "k": (KV_HEADS, dim), "v": (KV_HEADS, value_dim)}
        return {key: (BATCH, length, *tail) for key, tail in tails.items()}

    def call(shapes: dict[str, tuple], window: int | None, ids: Any = None) -> tuple:
        types = {key: jax.ShapeDtypeStruct(shape, dtype) for key, shape in shapes.items()}
        return comparison.random_like(types), {"window": window, "segment_ids": ids}

    whole = tokens(length)
    if plain:
        calls = {"full attention": call(whole, None), "a window": call(whole, WINDOW)}
    else:
        ring = {"held keys": tokens(WINDOW)["k"], "held values": tokens(WINDOW)["v"]}
        calls = {
            "a call with state": call(whole | ring, WINDOW, comparison.sample_segments(length)),
            "decoding": call(tokens(1) | ring, WINDOW, comparison.STEP_SEGMENTS),
        }
    return comparison.compare_calls(
        functools.partial(_attend, totals=sinks),
        calls,
        trusted,
        implementation=name,
        interpret=interpret,
    )


def _attend(inputs: dict[str, Any], segment_ids: Any, **options: Any) -> dict[str, Any]:
    state = None
    if segment_ids is not None:
        keys, values = (inputs[key].swapaxes(1, 2) for key in ("held keys", "held values"))
        state = WindowState(Ring(keys, values, jnp.array(SEEN)), jnp.ones(BATCH, jnp.int32))
    qkv = inputs["q"], inputs["k"], inputs["v"]
    # No back end writes the new state, so there is none to judge.
    out, log_total, _ = attend(*qkv, state=state, segment_ids=segment_ids, **options)
    return {"out": out} if log_total is None else {"out": out, "denominator": log_total}
