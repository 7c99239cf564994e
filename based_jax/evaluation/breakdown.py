"""Perplexity taken apart: for each byte, by position, and on the recall slice."""

import math
from typing import Any

import numpy as np
from jax.sharding import Mesh

from based_jax.data.batches import HeldOut
from based_jax.data.tokenizers import Tokenizer
from based_jax.evaluation.perplexity import row_losses, summarise
from based_jax.evaluation.recall_slice import RecallSlice
from based_jax.model.language_model import LanguageModel

# More than the tokens of any one character.
OVERLAP = 16


def breakdown(
    model: LanguageModel,
    held_out: HeldOut,
    tokenizer: Tokenizer,
    mesh: Mesh,
    batch_size: int,
    recall_slice: RecallSlice | None = None,
    *,
    progress: bool = False,
) -> dict[str, Any]:
    """What `perplexity` gives, and more. `by_position` doubles its ranges as it goes."""
    totals, counts = np.zeros((2, len(held_out[0].tokens)))
    slice_total, slice_count, text = 0.0, 0, _ByteCounter(tokenizer)
    rows = row_losses(model, held_out, mesh, batch_size, progress=progress)
    for index, (losses, scored) in enumerate(rows):
        row, totals, counts = held_out[index], totals + losses, counts + scored
        text.add(row.labels[scored].tolist())
        if recall_slice is not None:
            members = recall_slice.members(row)
            slice_total, slice_count = (
                slice_total + losses[members].sum(),
                slice_count + members.sum(),
            )

    scores: dict[str, Any] = summarise(totals.sum(), counts.sum())
    scores["bits_per_byte"] = float(totals.sum()) / math.log(2) / text.bytes if text.bytes else None
    if recall_slice is not None:
        rest = totals.sum() - slice_total, counts.sum() - slice_count
        for name, (total, count) in ("slice", (slice_total, slice_count)), ("other", rest):
            scores[f"{name}_perplexity"] = summarise(total, count)["perplexity"] if count else None
        scores |= {"slice_tokens": int(slice_count), "slice_threshold": recall_slice.threshold}
        scores["slice_share"] = int(slice_count) / scores["tokens"]
    edges = [0, *(1 << n for n in range(4, (len(totals) - 1).bit_length())), len(totals)]
    scores["by_position"] = [
        {"from": start, "to": stop - 1} | summarise(totals[start:stop].sum(), count)
        for start, stop in zip(edges, edges[1:], strict=False)
        if (count := counts[start:stop].sum())
    ]
    return scores


class _ByteCounter:
    """The UTF-8 bytes of the text that some ids spell, even where a row cuts a character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._decode, self.bytes = tokenizer.decode, 0
        self._tail: list[int] = []

    def add(self, ids: list[int]) -> None:
        before, after = (len(self._decode(x).encode()) for x in (self._tail, self._tail + ids))
        self._tail, self.bytes = (self._tail + ids)[-OVERLAP:], self.bytes + after - before
