"""Curves drawn from a sweep's rows."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np
from etils import epath

from based_jax.sweeps.rows import BUDGET_LABELS, Row, chosen, headline, spread
from based_jax.system import plotting

SWEEP_PLOT = "sweep.png"
MARKERS = "osD^vP*X"


def draw_curves(
    axes: Any,
    rows: list[Row],
    series: Callable[[Row], str],
    x: Callable[[Row], Any],
    y: Callable[[Row], float] = lambda row: headline(row)[1],
) -> None:
    """A line for each series through its points' means, with bars from worst seed to best."""
    lines = collections.defaultdict(list)
    for seeds in chosen(rows):
        lines[series(seeds[0])].append((x(seeds[0]), *spread(seeds, y)))
    for index, (name, points) in enumerate(lines.items()):
        places, *scores = zip(*sorted(points), strict=True)
        mean, least, most = np.array(scores)
        bars = np.maximum([mean - least, most - mean], 0)
        style = {"marker": MARKERS[index % len(MARKERS)], "capsize": 3, "alpha": 0.85}
        axes.errorbar(places, mean, bars, label=plotting.label(name), **style)


def draw_bars(axes: Any, rows: list[Row], name: Callable[[Row], str]) -> None:
    """A bar for each point's mean score, and a dot for each seed."""
    points = chosen(rows)
    for place, seeds in enumerate(points):
        scores = [headline(row)[1] for row in seeds if row["status"] == "finished"]
        axes.barh(place, spread(seeds, lambda row: headline(row)[1])[0], color="C0", alpha=0.5)
        axes.plot(scores, [place] * len(scores), ".", color="0.15")
    axes.set_yticks(range(len(points)), [name(seeds[0]) for seeds in points])
    axes.invert_yaxis()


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
    figure.legend(loc="outside right upper", fontsize="small")
    plotting.save_figure(figure, workdir / SWEEP_PLOT)
