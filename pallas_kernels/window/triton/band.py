"""Which tokens meet. Each query sees one span of keys, and each key is seen by one of queries.

Both ends of a span grow with the token. So a block of tokens need visit only the range from the
start of its first span to the end of its last, and mask only outside the part common to all.
"""

import triton
import triton.language as tl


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
