"""`pallas_kernels.window_attention` as a part of a mixer or a block, on any mesh."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from based_jax.nn.axes import per_shard
from based_jax.nn.recurrence import positions
from based_jax.nn.rotary import rotate
from pallas_kernels import init_window_state, window_attention
from pallas_kernels.errors import UserError
from pallas_kernels.window.api import WindowState
from pallas_kernels.window.ring import Ring


def empty_cache(
    batch_size: int,
    kv_heads: int,
    head_dim: int,
    max_length: int | None,
    *,
    window: int | None = None,
    dtype: DTypeLike = jnp.float32,
) -> Ring:
    """The keys and values with which `attention` starts, to return from `empty_memory`."""
    sizes = batch_size, kv_heads, head_dim
    return init_window_state(*sizes, window=window, max_length=max_length, dtype=dtype).ring


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    cache: Ring | None,
    documents: jax.Array | None,
    *,
    window: int | None = None,
    rotary_base: float | None = 10_000.0,
    implementation: str = "auto",
    interpret: bool = False,
) -> tuple[jax.Array, Ring | None]:
    """Causal softmax attention within each document: the output, and the next cache.

    Args:
        q: [batch, time, heads, dim].
        k, v: the same, or with fewer heads.
        cache: from `empty_cache`. Where no state is carried, as in training, it arrives as None.
        window: the number of keys that a query sees, as the cache was made for; all if unset.
        rotary_base: that of the rotary positions on `q` and `k`, or None for none.
    """
    dtype = v.dtype if cache is None else cache.keys.dtype
    if rotary_base is not None:
        count = jnp.zeros(1, jnp.int32) if cache is None else cache.length
        position, _ = positions(q, count, documents)
        q, k = (rotate(x, position, base=rotary_base) for x in (q, k))
    # As segment ids, the cache's document is 1 and the padding is 0.
    ids = None if documents is None else documents + 1
    state = None if cache is None else WindowState(cache, jnp.ones_like(cache.length))
    kernel = functools.partial(
        window_attention, window=window, implementation=implementation, interpret=interpret
    )
    y, state = per_shard(kernel, [x.astype(dtype) for x in (q, k, v)], state, ids)
    return y.astype(v.dtype), state and state.ring


def without_caches(memory: Any) -> Any:
    """For a call that carries no state, where attending to an empty cache would be wasted work."""
    return jax.tree.map(lambda x: None if _is_cache(x) else x, memory, is_leaf=_is_cache)


def with_caches_grown(state: Any, wanted: Any, kind: str) -> Any:
    """`state` in the shapes of `wanted`, if only its caches are larger there."""

    def grown(old: Any, new: Any) -> Any:
        if _is_cache(old):
            return padded_to(old, new)
        if old.shape != new.shape:
            raise UserError(
                f"the state of {kind} grows, and only that class knows how; define its "
                "`grow_state`, or give the context a max_length="
            )
        return old

    return jax.tree.map(grown, state, wanted, is_leaf=_is_cache)


def padded_to(state: Any, wanted: Any, *, at_start: bool = False) -> Any:
    """A `grow_state` for arrays that fill from their start, or with `at_start`, from their end."""

    def pad(old: jax.Array, new: jax.Array) -> jax.Array:
        gaps = [large - small for large, small in zip(new.shape, old.shape, strict=True)]
        return jnp.pad(old, [(gap, 0) if at_start else (0, gap) for gap in gaps])

    return jax.tree.map(pad, state, wanted)


def _is_cache(x: Any) -> bool:
    return isinstance(x, Ring)
