"""Curves and bars from a sweep's rows, with a mark on every point that should be doubted."""

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath
from matplotlib import markers
from matplotlib.axes import Axes

from based_jax.plots import style
from based_jax.runs import summary
from based_jax.runs.rows import Row
from based_jax.runs.summary import BUDGET_LABELS, Result

SWEEP_PLOT = "sweep.png"
DASHES = "-", "--", ":", "-."
Line = list[tuple[Any, Result]]
"""Results, each with its place along the x axis."""

# What an outline around a point means, its shape, and whether a row has it.
_DOUBTS: dict[str, tuple[str, Callable[[Row], Any]]] = {
    "a seed diverged; on the edge, the mean is infinite": (
        "X",
        lambda row: row["status"] == "diverged",
    ),
    "missed its budget": ("D", summary.missed_budgets),
    "still learning at the cap": ("o", lambda row: row.get("capped")),
    "best rate at the grid's edge": ("s", lambda row: row.get("at_edge")),
    "stopped early": ("v", lambda row: row.get("behind")),
}
_OUTLINE: dict[str, Any] = {"markersize": 13, "fillstyle": "none", "color": "0.15"}
_CHOSE_RATE: dict[str, Any] = {
    "label": "the seed that chose the learning rate",
    "marker": markers.CARETLEFT,
    "markersize": 5,
    "linestyle": "none",
    "color": "0.15",
    "zorder": 3,
}


def draw_sweep(rows: list[Row], workdir: epath.Path) -> None:
    """Writes sweep.png, of each point's main score against its size."""
    budgets = [size for size, label in BUDGET_LABELS.items() if label in rows[0]["point"]]
    size = budgets[0] if budgets else "state_bytes"

    def name(row: Row) -> str:
        labels = as_measured(row)
        return ", ".join(str(labels[key]) for key in labels if key != BUDGET_LABELS[size])

    with style.panels(workdir / SWEEP_PLOT) as (axes,):
        draw_curves(axes, rows, name, lambda row: row[size])
        axes.set_xlabel(size.replace("state_bytes", "state (bytes)"))
        style.log_axis(axes, "x")


def draw_curves(
    axes: Axes,
    rows: Sequence[Row],
    line: Callable[[Row], str],
    x: Callable[[Row], float],
    y: str | None = None,
) -> None:
    """Draws lines through the points' means, with bars from the worst seed to the best.

    Args:
        line: the name of the line that a row belongs to.
        x: a row's place along it.
        y: a name that `Result.scores` takes; the main score by default.
    """
    lines: dict[str, Line] = collections.defaultdict(list)
    for result in summary.results(rows):
        lines[line(result.rows[0])].append((x(result.rows[0]), result))
    y = y or summary.headline(rows)
    draw_lines(axes, lines, y)
    axes.set_ylabel(y.replace("_", " "))


def draw_bars(axes: Axes, bars: Mapping[str, Result | None], x: str = "test_accuracy") -> None:
    """Draws a named bar for each result's mean of the score `x`, and a dot for each seed.

    A name with no result is a heading.
    """
    axes.set_yticks(range(len(bars)), map(style.label, bars))
    for place, result in enumerate(bars.values()):
        if result is None:
            axes.get_yticklabels()[place].set_fontweight("bold")
            continue
        mean = result.spread(x)[0]
        if math.isfinite(mean):
            axes.barh(place, mean, color="C0", alpha=0.5)
        for row, score in zip(result.rows, result.scores(x), strict=True):
            if row["seed"] in result.chose_rate:
                axes.plot(score, place, **_CHOSE_RATE)
            else:
                axes.plot(score, place, ".", color="0.15")
        if mean == math.inf:
            _outline(axes, 1, place, result, transform=axes.get_yaxis_transform())
        else:
            _outline(axes, mean, place, result)
    axes.tick_params(axis="y", length=0)
    axes.grid(False, axis="y")
    axes.set(xlabel=x.replace("_", " "), ylim=(len(bars) - 0.4, -0.6))


def draw_lines(axes: Axes, lines: Mapping[str, Line], y: str) -> None:
    """An infinite mean, as of a perplexity with a diverged seed, lies on the upper edge."""
    for index, (name, line) in enumerate(lines.items()):
        named = any(isinstance(place, str) for place, _ in line)
        line = line if named else sorted(line, key=lambda point: point[0])
        look = line_look(index)
        if named:
            look["linestyle"] = "none"
        spreads = np.array([result.spread(y) for _, result in line], float).reshape(-1, 3)
        mean, least, most = np.where(np.isfinite(spreads), spreads, np.nan).T
        if line:
            axes.errorbar(
                [place for place, _ in line],
                mean,
                np.maximum([mean - least, most - mean], 0),
                label=style.label(name) + (f" (no {y})" if np.isnan(spreads).all() else ""),
                capsize=3,
                **look,
            )
        for (place, result), height in zip(line, spreads[:, 0], strict=True):
            for row, score in zip(result.rows, result.scores(y), strict=True):
                if row["seed"] in result.chose_rate and y not in row:
                    axes.plot([place], score, **_CHOSE_RATE)
            if height == math.inf:
                edge = axes.get_xaxis_transform()
                axes.plot([place], 1, transform=edge, clip_on=False, **look)
                _outline(axes, place, 1, result, transform=edge)
            else:
                _outline(axes, place, height, result)


def line_look(index: int) -> dict[str, Any]:
    return {
        "color": f"C{index % 10}",
        "linestyle": DASHES[index // 10 % len(DASHES)],
        "marker": style.MARKERS[(index + index // 10) % len(style.MARKERS)],
        "alpha": 0.85,
    }


def as_measured(row: Row) -> dict[str, Any]:
    """The row's labels, with its measured size in place of any budget that it missed."""
    missed = summary.missed_budgets(row)
    return row["point"] | {BUDGET_LABELS[size]: measured for size, measured in missed.items()}


def _outline(axes: Axes, x: Any, y: float, result: Result, **placing: Any) -> None:
    for meaning, (shape, applies) in _DOUBTS.items():
        if any(map(applies, result.rows)):
            axes.plot([x], [y], shape, label=meaning, clip_on=False, **_OUTLINE, **placing)
