"""The problem on which linear attention is checked and timed. See `core/comparison.py`.

A call without a state, gates or documents runs the same kernels on zeros, so it always has them.
"""

from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.core import samples
from pallas_kernels.linear.api import LinearCase, LinearState, linear_attention


def draw(case: LinearCase) -> tuple[dict[str, jax.Array], Any]:
    shape = case.batch, case.length, case.heads
    q, k = samples.normal(0, 2, *shape[:2], case.key_heads or case.heads, case.key_dim)
    v = samples.normal(1, *shape, case.value_dim)
    # The delta rule erases what keys share, so its memory does not grow along their mean.
    if case.dtype != "float32" and not case.delta:
        q, k = samples.with_shared_mean(q, k)
    k /= jnp.linalg.norm(k, axis=-1, keepdims=True)
    inputs = {"q": q.astype(case.dtype), "k": k.astype(case.dtype), "v": v.astype(case.dtype)}
    gate = 2 * samples.uniform(2, *shape, case.key_dim) * samples.log_decays(case.heads)[:, None]
    inputs["log_decay"] = gate if case.channel_gates else gate[..., 0]
    if case.delta:
        inputs["strength"] = samples.uniform(3, *shape)
    inputs["memory"] = samples.normal(4, case.batch, case.heads, case.key_dim, case.value_dim)
    return inputs, samples.segment_ids(case)


def call(
    case: LinearCase, inputs: dict[str, jax.Array], ids: Any, **options: Any
) -> dict[str, jax.Array]:
    tokens: Any = {name: x for name, x in inputs.items() if name != "memory"}
    state: Any = LinearState(inputs["memory"], jnp.ones(case.batch, jnp.int32))
    out, state = linear_attention(**tokens, state=state, segment_ids=ids, **options)
    return {"out": out, "memory": state.memory}


def as_judged(name: str, x: jax.Array) -> jax.Array:
    """The memory has channels in the place of time, so that each block of them is judged apart."""
    return x.swapaxes(1, 2) if name == "memory" else x
