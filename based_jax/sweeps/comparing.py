"""`based plot`: finds what each path holds, and draws runs or sweeps in one figure."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath
from matplotlib import ticker

from based_jax.data import own_files
from based_jax.sweeps import fairness, lines, rows
from based_jax.sweeps.plots import MARKERS, SWEEP_PLOT, draw_doubts
from based_jax.system import plotting, storage, terminal
from based_jax.training import metrics
from based_jax.training.metrics import METRICS
from pallas_kernels.errors import UserError

ROWS = "rows.jsonl"
DASHES, MOST_MARKED, MOST_TICKS = ("-", "--", ":", "-."), 30, 8
_SPREAD_WIDELY = ("state_bytes", "parameters", "flops", "learning_rate")


@plotting.styled()
def plot(
    paths: Sequence[str | os.PathLike],
    output: str | os.PathLike,
    *,
    x: str | None = None,
    y: Sequence[str] = (),
    by: Sequence[str] = (),
    log: str = "auto",
    title: str | None = None,
) -> dict[str, Any]:
    """Draws a panel for each `y`, and returns what it drew."""
    target = storage.resolve(output)
    _check_output(target)
    places = list(dict.fromkeys(map(storage.resolve, paths)))
    kinds, contents = zip(*map(_read, places), strict=True)
    if len(set(kinds)) > 1:
        run, sweep = (places[kinds.index(kind)] for kind in ("runs", "sweeps"))
        raise UserError(f"{run} is a run and {sweep} is a sweep; plot them one at a time")
    sources, are_sweeps = dict(zip(_names(places), contents, strict=True)), kinds[0] == "sweeps"
    if by and not are_sweeps:
        raise UserError("--by groups a sweep's points, but each run is one line; drop it")
    panels = list(
        lines.of_sweeps(sources, x, y, by) if are_sweeps else lines.of_runs(sources, x, y)
    )

    figure, grid = plotting.new_figure(len(panels), columns=2)
    names = list(dict.fromkeys(n for p in panels for n, points in p.lines.items() if points))
    handles, doubts = {}, dict[str, Any]()
    for axes, panel in zip(grid, panels, strict=True):
        for name, points in panel.lines.items():
            if points:
                handles[name] = _draw(axes, points, names.index(name), are_sweeps)
        doubts |= draw_doubts(axes, panel.rows)
        _scale(axes, panel, log, are_sweeps)
    plotting.legend_beside(figure, {name: handles[name] for name in names} | doubts)
    if title:
        figure.suptitle(terminal.printable(title))
    target.parent.mkdir(parents=True, exist_ok=True)
    plotting.save_figure(figure, target)
    drawn = [
        {"line": name, "y": panel.y, "points": len(points), "last": points[-1][1]}
        for panel in panels
        for name, points in panel.lines.items()
        if points
    ]
    return {"output": str(target), "x": panels[0].x, "lines": drawn}


def _check_output(path: epath.Path) -> None:
    if path.suffix.lower() != ".png":
        raise UserError(f"--output names a PNG file, but {path} does not end in .png")
    try:
        own_files.check_plot_replaceable(path)
        # Beside a first release's rows, that takes any figure of matplotlib's for one of ours.
        ours = not path.exists() or path.name == SWEEP_PLOT or plotting.is_signed(path)
    except UserError:
        ours = False
    if not ours:
        raise UserError(f"{path} is not our plot, and would be replaced; name another --output")


def _read(path: epath.Path) -> tuple[str, list[rows.Row]]:
    """Only JSON is read, so a user's mixer need not be importable."""
    if not path.exists():
        raise storage.missing("there is no", path, "give the folder of a run or of a sweep")
    if not path.is_dir():
        is_sweep = path.name.startswith(ROWS) or own_files.declares(path, "sweep row")
        is_sweep |= path.suffix != ".jsonl"  # Compressed rows; anything else is refused there.
        found = ("sweeps", rows.read_rows(path)) if is_sweep else ("runs", metrics.read_rows(path))
    elif (path / ROWS).exists():
        found = "sweeps", rows.read_rows(path / ROWS)
    elif (path / "rows").is_dir():  # A sweep that has not yet ended.
        found = "sweeps", fairness.marked(rows.RowFolder(path / "rows").rows())
    elif (path / METRICS).exists():
        found = "runs", metrics.read_rows(path / METRICS)
    else:
        raise UserError(
            f"{path} has neither {METRICS} nor {ROWS}; give a run's or a sweep's folder"
        )
    if not found[1]:
        raise UserError(f"{path} has no rows yet; wait for its first, or leave it out")
    return found


def _names(paths: list[epath.Path]) -> list[str]:
    """The fewest last parts that tell the paths apart."""
    parts = [path.parts[: -1 if path.name in (METRICS, ROWS) else None] for path in paths]
    for count in range(1, max(map(len, parts)) + 1):
        names = ["/".join(part[-count:]) for part in parts]
        if len(set(names)) == len(names):
            return names
    return list(map(str, paths))


def _draw(axes: Any, points: list[tuple], index: int, with_bars: bool) -> Any:
    places, *scores = zip(*points, strict=True)
    mean, least, most = np.array(scores, float)
    named = isinstance(places[0], str)
    style = {
        "color": f"C{index % 10}",
        "linestyle": "none" if named else DASHES[index // 10 % len(DASHES)],
        "marker": MARKERS[index % len(MARKERS)] if with_bars or len(mean) <= MOST_MARKED else "",
        "alpha": 0.85,
    }
    if not with_bars:
        return axes.plot(places, mean, markersize=3, **style)[0]
    places = tuple(map(terminal.printable, places)) if named else places
    return axes.errorbar(
        places, mean, np.maximum([mean - least, most - mean], 0), capsize=3, **style
    )


def _scale(axes: Any, panel: lines.Panel, log: str, is_sweep: bool) -> None:
    points = [point for line in panel.lines.values() for point in line]
    places, numeric = sorted({p[0] for p in points}), lines.is_number(points[0][0])
    if log == "auto":
        wide = is_sweep and numeric and places[0] > 0
        log = (
            "x"
            if wide and places[-1] >= (4 if panel.x in _SPREAD_WIDELY else 8) * places[0]
            else ""
        )
    for letter, name, values in ("x", panel.x, places), ("y", panel.y, [p[1] for p in points]):
        axis = getattr(axes, f"{letter}axis")
        axis.set_label_text(terminal.printable(name))
        if letter in log.replace("none", ""):
            if not any(lines.is_number(value) and value > 0 for value in values):
                raise UserError(f"{name} has no positive number for a log axis; use --log=none")
            getattr(axes, f"set_{letter}scale")("log", nonpositive="mask")
            plotting.readable_log_labels(axis)
        elif all(type(value) is int for value in values):
            axis.set_major_locator(ticker.MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]))
            axis.set_major_formatter(plotting.SHORT_NUMBERS)
    if is_sweep and numeric and len(places) <= MOST_TICKS and panel.x not in lines.SIZES[:-1]:
        axes.xaxis.set_major_locator(ticker.FixedLocator(places))
    if not numeric:
        axes.margins(x=0.5 / len(places))
        if sum(map(len, places)) > 45:
            axes.tick_params("x", labelrotation=90)
