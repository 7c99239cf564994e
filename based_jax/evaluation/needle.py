"""Retrieval of a number from a long document, by length and depth."""

import itertools
import math
import os
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from based_jax.evaluation.request import Request
from based_jax.evaluation.results import Result
from based_jax.evaluation.text_model import TextModel
from based_jax.inference.scoring import score_continuations
from based_jax.system import memory
from based_jax.tasks.haystacks import DEPTHS, haystack, many_values, variables

PLOT, DOCUMENTS, Z = "needle.png", 32, 1.96
TOKEN_BYTES = 8
Row = dict[str, Any]
# What makes each kind of document, and how many needles it holds.
_KINDS = {
    "single": (haystack, 1),
    "multi": (haystack, DEPTHS),
    "values": (many_values, 4),
    "variables": (variables, 4),
}
_TITLES = {"single": "single-key", "multi": "multi-key", "values": "multi-value"}


def needles(model: TextModel, asked: Request) -> tuple[Result, list[Row]]:
    """The accuracies, and a row for each question."""
    lengths = sorted(set(asked.needle_lengths or [max(1, model.length // n) for n in (4, 2, 1)]))
    # A layer holds at least four arrays of the width, and a document's text and ids are kept too.
    count = asked.needle_documents or DOCUMENTS
    token_bytes = 4 * 4 * model.model.config.width / model.mesh.size + TOKEN_BYTES * DEPTHS * count
    fix = "lower --needle_lengths or --needle_documents"
    memory.check_fits(lengths[-1] * token_bytes, f"needles in {lengths[-1]:,} tokens", fix)
    cases = itertools.product(dict.fromkeys(asked.needle_kinds or ("single", "multi")), lengths)
    seed = asked.seed or 0
    questions = [q for kind, n in cases for q in _questions(model, kind, n, count, seed)]
    rows, pairs, tails = zip(*questions, strict=True)
    scores = score_continuations(model.model, pairs, model.mesh, model.batch_size)
    marked = [
        row | {"correct": score.greedy_tail >= tail}
        for row, score, tail in zip(rows, scores, tails, strict=True)
    ]
    result = {"needle": _pooled(marked, "kind", "length")}
    return result | {"needle_by_depth": _pooled(marked, "kind", "length", "depth")}, marked


def interval(groups: Sequence[Sequence[bool]]) -> tuple[float, float]:
    """Wilson's, at 95%. Where a document's answers rise and fall together, they count as fewer."""
    count = float(sum(map(len, groups)))
    share = sum(map(sum, groups)) / count
    variance = sum((sum(group) - share * len(group)) ** 2 for group in groups) / count**2
    count = min(count, share * (1 - share) / variance) if variance else count
    centre, shrink = share + Z**2 / (2 * count), 1 + Z**2 / count
    half = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2))
    return max(0.0, (centre - half) / shrink), min(1.0, (centre + half) / shrink)


def draw(cells: list[Row], path: str) -> None:
    from based_jax.plots import style

    kinds = list(dict.fromkeys(cell["kind"] for cell in cells))
    lengths = sorted({cell["length"] for cell in cells})
    with style.styled():
        figure, panels = style.new_figure(len(kinds), panel_size=(1.6 + 1.1 * len(lengths), 4))
        for axes, kind in zip(panels, kinds, strict=True):
            grid = np.full((DEPTHS, len(lengths)), np.nan)
            for cell in (cell for cell in cells if cell["kind"] == kind):
                row, column, share = (
                    int(cell["depth"] * DEPTHS),
                    lengths.index(cell["length"]),
                    cell["accuracy"],
                )
                grid[row, column], colour = share, "white" if share < 0.6 else "black"
                text = f"{share:.0%}\n{cell['low']:.0%} to {cell['high']:.0%}"
                axes.text(column, row, text, ha="center", va="center", color=colour, size="x-small")
            image = axes.imshow(grid, vmin=0, vmax=1, aspect="auto")
            axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
            axes.set_yticks(np.arange(DEPTHS + 1)[::2] - 0.5, ["start", "25%", "50%", "75%", "end"])
            axes.set(title=_TITLES.get(kind, kind), xlabel="tokens", ylabel="the needle's place")
            axes.grid(False)
        figure.colorbar(image, ax=panels, label="accuracy")
        style.save_figure(figure, path)


def _questions(model: TextModel, kind: str, length: int, count: int, seed: int) -> Iterator[tuple]:
    """Each one's row, its document's ids and its own, and how many of those are the answer."""
    tokenizer = model.tokenizer
    for index in range(count):
        rng = random.Random(f"{seed} {kind} {length} {index}")
        make, count_of_needles = _KINDS[kind]
        stride = DEPTHS // count_of_needles
        depths = list(range(index % stride, DEPTHS, stride))
        text, hidden = make(rng, length, depths, lambda text: len(tokenizer.encode(text)))
        for needle in hidden:
            ends = "", needle.question, needle.question + needle.answer
            document, asked, whole = (tokenizer.encode_prompt(text + end) for end in ends)
            shared, known = (len(os.path.commonprefix([ids, whole])) for ids in (document, asked))  # type: ignore[type-var]
            row = {"kind": kind, "length": length, "depth": (needle.depth + 0.5) / DEPTHS}
            row |= {"document": index, "question": needle.question, "answer": needle.answer}
            yield row, (whole[:shared], whole[shared:]), len(whole) - known


def _pooled(rows: list[Row], *keys: str) -> list[Row]:
    cells: dict[tuple, dict[int, list[bool]]] = {}
    for row in rows:
        cell = cells.setdefault(tuple(row[key] for key in keys), {})
        cell.setdefault(row["document"], []).append(row["correct"])
    pooled = []
    for place, documents in cells.items():
        answers, (low, high) = sum(documents.values(), []), interval(list(documents.values()))
        figures = {"accuracy": float(np.mean(answers)), "low": low, "high": high}
        pooled.append(dict(zip(keys, place, strict=True)) | figures | {"questions": len(answers)})
    return pooled
