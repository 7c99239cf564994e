"""Which tokens meet. Each query sees one span of keys, and each key is seen by one of queries.

Both ends of a span grow with the token. So a block of tokens need visit only the range from the
start of its first span to the end of its last, and mask only outside the part common to all.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl


def document_edges(documents: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each key, the index of the first key of its document, and of the one after the last."""
    keys = documents.shape[1]
    index = jnp.arange(keys, dtype=jnp.int32)
    changes = documents[:, 1:] != documents[:, :-1]
    starts = jnp.where(jnp.pad(changes, ((0, 0), (1, 0))), index, 0)
    ends = jnp.where(jnp.pad(changes, ((0, 0), (0, 1))), index + 1, keys)
    return jax.lax.cummax(starts, axis=1), jax.lax.cummin(ends, axis=1, reverse=True)


@triton.jit
def keys_seen_by(query: tl.tensor, starts: tl.tensor, plan: tl.constexpr) -> tuple:
    """The half-open span of keys. Queries past the end repeat the last."""
    own = tl.minimum(query, plan.queries - 1) + plan.history
    first = tl.maximum(own + 1 - plan.window, 0)
    if plan.has_documents:
        first = tl.maximum(first, tl.load(starts + own))
    return first, own + 1


@triton.jit
def queries_seeing(key: tl.tensor, ends: tl.tensor, plan: tl.constexpr) -> tuple:
    """The half-open span of queries, which is empty for a key too far back in the history."""
    own = tl.minimum(key, plan.keys - 1)
    end = tl.minimum(own + plan.window, plan.keys)
    if plan.has_documents:
        end = tl.minimum(end, tl.load(ends + own))
    return tl.maximum(own - plan.history, 0), end - plan.history


@triton.jit
def extent(spans: tl.tuple) -> tuple:
    """The start and end of the spans' union, and of their intersection."""
    first, end = spans
    return tl.min(first, 0), tl.max(end, 0), (tl.max(first, 0), tl.min(end, 0))


@triton.jit
def mask(scores: tl.tensor, start: tl.tensor, spans: tl.tuple, common: tl.tuple) -> tl.tensor:
    """Hides the scores outside each row's span. Columns count from `start`."""
    if (start < common[0]) | (start + scores.shape[1] > common[1]):
        column = tl.arange(0, scores.shape[1])[None, :] + start
        inside = (column >= spans[0][:, None]) & (column < spans[1][:, None])
        scores = tl.where(inside, scores, float("-inf"))
    return scores
