"""Curves drawn from a sweep's rows."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from etils import epath

from based_jax.sweeps.rows import BUDGET_LABELS, Row, chosen, headline, spread
from based_jax.system import plotting

SWEEP_PLOT = "sweep.png"
MARKERS = "osD^vP*X<>"
# The key in a row, the outline around its point, and what that means.
DOUBTS = {
    "capped": ("o", "still learning at the cap"),
    "at_edge": ("s", "best rate at the grid's edge"),
    "behind": ("v", "stopped early"),
}


def draw_doubts(axes: Any, points: Iterable[tuple[Any, float, Row]]) -> dict[str, Any]:
    """Outlines each (x, y) whose row is marked, and returns the legend's entries."""
    points, handles = list(points), {}
    for key, (marker, meaning) in DOUBTS.items():
        if places := [(x, y) for x, y, row in points if row.get(key)]:
            style = {"marker": marker, "markersize": 13, "fillstyle": "none", "color": "0.15"}
            xs, ys = zip(*places, strict=True)
            (handles[meaning],) = axes.plot(xs, ys, linestyle="none", label=meaning, **style)
    return handles


def draw_curves(
    axes: Any,
    rows: list[Row],
    series: Callable[[Row], str],
    x: Callable[[Row], Any],
    y: Callable[[Row], float] = lambda row: headline(row)[1],
) -> None:
    """A line for each series through its points' means, with bars from worst seed to best."""
    lines = collections.defaultdict(list)
    for seeds in (best := chosen(rows)):
        lines[series(seeds[0])].append((x(seeds[0]), *spread(seeds, y)))
    for index, (name, points) in enumerate(lines.items()):
        places, *scores = zip(*sorted(points), strict=True)
        mean, least, most = np.array(scores)
        bars = np.maximum([mean - least, most - mean], 0)
        style = {"marker": MARKERS[index % len(MARKERS)], "capsize": 3, "alpha": 0.85}
        axes.errorbar(places, mean, bars, label=plotting.label(name), **style)
    draw_doubts(axes, [(x(seeds[0]), spread(seeds, y)[0], seeds[0]) for seeds in best])


def draw_bars(axes: Any, rows: list[Row], name: Callable[[Row], str]) -> None:
    """A bar for each point's mean score, and a dot for each seed."""
    points = chosen(rows)
    means = [spread(seeds, lambda row: headline(row)[1])[0] for seeds in points]
    axes.barh(range(len(points)), means, color="C0", alpha=0.5)
    for place, seeds in enumerate(points):
        scores = [headline(row)[1] for row in seeds if row["status"] == "finished"]
        axes.plot(scores, [place] * len(scores), ".", color="0.15")
    draw_doubts(axes, [(means[place], place, seeds[0]) for place, seeds in enumerate(points)])
    axes.set_yticks(range(len(points)), [name(seeds[0]) for seeds in points])
    axes.invert_yaxis()


@plotting.styled()
def draw_sweep(rows: list[Row], workdir: epath.Path) -> None:
    """Each point's main score against its size, for a sweep that has no plot of its own."""
    budgets = [what for what, label in BUDGET_LABELS.items() if label in rows[0]["point"]]
    size = [*budgets, "state_bytes"][0]
    figure, (axes,) = plotting.new_figure()
    draw_curves(
        axes,
        rows,
        lambda row: ", ".join(str(v) for k, v in row["point"].items() if k != BUDGET_LABELS[size]),
        lambda row: row[size],
    )
    names = [headline(row)[0] for row in rows if row["status"] == "finished"]
    xlabel = size.replace("state_bytes", "state (bytes)")
    axes.set(xscale="log", xlabel=xlabel, ylabel=[*names, ""][0].replace("_", " "))
    plotting.readable_log_labels(axes.xaxis)
    handles, labels = axes.get_legend_handles_labels()
    plotting.legend_beside(figure, dict(zip(labels, handles, strict=True)))
    plotting.save_figure(figure, workdir / SWEEP_PLOT)
