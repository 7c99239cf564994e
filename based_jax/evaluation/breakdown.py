"""Perplexity taken apart: for each byte, by position, and on the recall slice."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from based_jax.data.batches import Batch, Rows
from based_jax.data.held_out_sets import summarise
from based_jax.data.partial_text import ByteCounter
from based_jax.data.tokenizers import Tokenizer
from based_jax.evaluation.perplexity import row_losses
from based_jax.evaluation.recall_slice import RecallSlice
from based_jax.inference.not_finite import not_finite
from based_jax.model.language_model import LanguageModel


class Tally(NamedTuple):
    """Sums over some held-out text: the loss and the tokens at each position, and on the slice."""

    totals: np.ndarray
    counts: np.ndarray
    bytes: int
    slice_total: float
    slice_count: int
    slice_threshold: int | None


def tally(
    model: LanguageModel,
    held_out: Rows,
    tokenizer: Tokenizer,
    mesh: Mesh,
    batch_size: int,
    recall_slice: RecallSlice | None,
    progress: bool,
) -> Tally:
    totals, counts = np.zeros((2, len(held_out[0].tokens)))
    slice_total, slice_count, text = 0.0, 0, ByteCounter(tokenizer)
    opened: Any = _Opened(held_out, tokenizer) if tokenizer.special.opening else held_out
    rows: Any = row_losses(model, opened, mesh, batch_size, progress=progress)
    for index, (losses, scored) in enumerate(rows):
        if not np.isfinite(losses[scored]).all():
            rows.close()  # Ends the line of its progress bar.
            raise not_finite(model.config)
        row, totals, counts = held_out[index], totals + losses, counts + scored
        text.add(row.labels[scored].tolist())
        if recall_slice is not None:
            members = recall_slice.members(row)
            slice_total += losses[members].sum()
            slice_count += members.sum()
    threshold = None if recall_slice is None else recall_slice.threshold
    return Tally(totals, counts, text.bytes, slice_total, slice_count, threshold)


def pooled(tallies: Sequence[Tally]) -> dict[str, Any]:
    """The scores of all their tokens together."""
    *parts, thresholds = zip(*tallies, strict=True)
    sums: list[Any] = [sum(column) for column in parts]
    totals, counts, size, slice_total, slice_count = sums
    scores: dict[str, Any] = summarise(totals.sum(), counts.sum())
    scores["bits_per_byte"] = float(totals.sum() / math.log(2) / size) if size else None
    if thresholds[0] is not None:
        rest = totals.sum() - slice_total, counts.sum() - slice_count
        for name, (total, count) in ("slice", (slice_total, slice_count)), ("other", rest):
            scores[f"{name}_perplexity"] = summarise(total, count)["perplexity"] if count else None
        scores |= {"slice_tokens": int(slice_count), "slice_threshold": thresholds[0]}
        scores["slice_share"] = int(slice_count) / scores["tokens"]
    edges = [0, *(1 << n for n in range(4, (len(totals) - 1).bit_length())), len(totals)]
    scores["by_position"] = [
        {"from": start, "to": stop - 1} | summarise(totals[start:stop].sum(), count)
        for start, stop in zip(edges, edges[1:], strict=False)
        if (count := counts[start:stop].sum())
    ]
    return scores


class _Opened:
    """Rows for a model that expects a start token: it is read in place of each end token."""

    def __init__(self, rows: Rows, tokenizer: Tokenizer) -> None:
        self._rows, self._end, self._start = rows, tokenizer.eos_id, tokenizer.special.prefix_id

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Batch:
        row = self._rows[index]
        lacks_start = (row.tokens == self._end) & (row.labels != self._start)
        return row._replace(tokens=np.where(lacks_start, self._start, row.tokens))
