"""The tables and the plot of the language-modelling experiment, from its rows."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from etils import epath

from based_jax.sweeps.plots import MARKERS
from based_jax.sweeps.rows import Row, chosen, spread
from based_jax.system import plotting, storage
from pallas_kernels.errors import UserError

PARTS = {"slice": "On the slice", "other": "On the rest"}
_KEYS = "perplexity", "low", "high"


def draw(rows: list[Row], workdir: epath.Path) -> None:
    """Writes table1.md, its plot, and table6.md. A cell is the seeds' mean and range."""
    for table, group in itertools.groupby(chosen(rows), lambda seeds: seeds[0]["point"]["table"]):
        points = list(group)
        lines = [_line(seeds) for seeds in points]
        columns = list(dict.fromkeys(name for line in lines for name in line))
        cells = [columns, ["---"] * len(columns)]
        cells += [[line.get(name, "diverged") for name in columns] for line in lines]
        text = "".join(f"| {' | '.join(line)} |\n" for line in cells)
        path = workdir / f"table{table}.md"
        if path.exists() and not path.read_bytes().startswith(f"| {columns[0]} |".encode()):
            raise UserError(f"{path} is not our table; move it, and run the command again")
        storage.write_atomically(path, text)
        if table == 1:
            _draw_perplexities(points, workdir / "language_modeling.png")


def _line(seeds: list[Row]) -> dict[str, str]:
    def figures(row: Row) -> dict[str, float]:
        test, names = (
            row["test"],
            {"Perplexity": "", "On the slice": "slice_", "On the rest": "other_"},
        )
        found = {name: test[f"{prefix}perplexity"] or math.nan for name, prefix in names.items()}
        found |= {t["task"]: 100 * t["contains"] for t in test.get("tasks", []) if "contains" in t}
        found |= {group["group"]: 100 * group["score"] for group in test.get("groups", [])}
        return found | {"Slice's share, %": 100 * test["slice_share"]}

    first = next((row for row in seeds if row["test"]), seeds[0])
    line = {"Model": first["point"]["model"], "Parameters": f"{first['parameters']:,}"}
    line["State bytes"] = f"{first['state_bytes']:,}"
    for name in figures(first) if first["test"] else ():
        mean, least, most = spread(seeds, lambda row: figures(row)[name])  # noqa: B023
        line[name] = f"{mean:.1f}" + (f" ({least:.1f} to {most:.1f})" if least < most else "")
    return line


@plotting.styled()
def _draw_perplexities(points: list[list[Row]], path: epath.Path) -> None:
    """Bars are 95% intervals over the test's windows, and dots are seeds."""
    figure, (*panels, reach) = plotting.new_figure(3, panel_size=(4, 3.6))
    for index, seeds in enumerate(points):
        tests = [row["test"] for row in seeds if row["test"]]
        style = {"color": f"C{index}", "marker": MARKERS[index % len(MARKERS)], "capsize": 3}
        for axes, part in zip(panels, PARTS, strict=True):
            scores = [{key: test[f"{part}_{key}"] for key in _KEYS} for test in tests]
            mean, *bars = _averaged(scores)
            axes.errorbar(mean, index, xerr=np.array(bars)[:, None], **style)
            dots = np.array([score["perplexity"] for score in scores], float)
            axes.plot(dots, [index + 0.2] * len(dots), ".", color="0.15")
        if ranges := list(zip(*(test["by_distance"] for test in tests), strict=True)):
            means, *bars = np.array([_averaged(scores) for scores in ranges]).T
            names = ["{from} to {to}".format(**scores[0]) for scores in ranges]
            reach.errorbar(names, means, bars, **style)
    for axes, title in zip(panels, PARTS.values(), strict=True):
        axes.set(title=title, xlabel="perplexity", ylim=(len(points) - 0.5, -0.5))
        axes.set_yticks(range(len(points)), [""] * len(points))
    panels[0].set_yticklabels([seeds[0]["point"]["model"] for seeds in points])
    reach.set(title="The slice, by distance", xlabel="tokens since the earlier mention")
    reach.set(ylabel="perplexity", ylim=(0, None))
    plotting.save_figure(figure, path)


def _averaged(scores: Iterable[dict[str, Any]]) -> tuple[float, float, float]:
    """The seeds' mean perplexity, and how far their mean interval reaches below and above it."""
    table = [[score[key] for key in _KEYS] for score in scores] or [[None] * 3]
    mean, low, high = np.array(table, float).mean(axis=0)
    return mean, mean - low, high - mean
