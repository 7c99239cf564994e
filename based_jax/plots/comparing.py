"""`based plot`: finds what each path holds, and draws runs or sweeps in one figure."""

import collections
import difflib
import json
import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

from etils import epath
from matplotlib import ticker
from matplotlib.axes import Axes

from based_jax.plots import layers, style, sweeps
from based_jax.runs import metrics, migrations, summary
from based_jax.runs.metrics import METRICS
from based_jax.runs.rows import ROWS, Row, RowFolder, read_rows
from based_jax.runs.summary import BUDGET_LABELS, Result
from based_jax.system import storage, terminal
from pallas_kernels.errors import UserError

SIZES = "state_bytes", "parameters", "flops", "steps", "seconds", "learning_rate"
ALIASES = {"state": "state_bytes", "optimizer.learning_rate": "learning_rate"}
MOST_MARKED = 30
MOST_TICKS = 8
MOST_LISTED = 24
_SPREAD_WIDELY = "state_bytes", "parameters", "flops", "learning_rate"

Points = dict[str, list[tuple[Any, float]]]
"""The (x, y) of each line's points."""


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
    if target.suffix.lower() != ".png":
        raise UserError(f"--output names a PNG file, but {target} does not end in .png")
    places = list(dict.fromkeys(map(storage.resolve, paths)))
    kinds, contents = zip(*map(_read, places), strict=True)
    if len(set(kinds)) > 1:
        run, sweep = (places[kinds.index(kind)] for kind in (_Runs, _Sweeps))
        raise UserError(f"{run} is a run and {sweep} is a sweep; plot them one at a time")
    chart = kinds[0](dict(zip(_names(places), contents, strict=True)), x, y, by)

    drawn = []
    with style.panels(target, len(chart.ys), columns=2) as grid:
        for axes, name in zip(grid, chart.ys, strict=True):
            label = f"{name} (root mean square)" if name in layers.SIZES else name
            axes.set(xlabel=terminal.printable(chart.x), ylabel=terminal.printable(label))
            lines = chart.draw(axes, name)
            if not any(lines.values()):
                raise UserError(f"no row has both {chart.x} and {name}; choose another --x or --y")
            for line, points in lines.items():
                if points:
                    last = points[-1][1]
                    drawn.append({"line": line, "y": name, "points": len(points), "last": last})
                else:
                    terminal.warn(f"{line} has no {name} against {chart.x}, so it is left out.")
            _scale(axes, chart.x, name, lines, log, isinstance(chart, _Sweeps))
        if title:
            grid[0].figure.suptitle(terminal.printable(title))
    return {"output": str(target), "x": chart.x, "lines": drawn}


class _Runs:
    """A line for each run's metrics, or for each layer of one run's diagnostics."""

    def __init__(
        self, runs: Mapping[str, list[Row]], x: str | None, ys: Sequence[str], by: Sequence[str]
    ) -> None:
        if by:
            raise UserError("--by groups a sweep's points, but each run is one line; drop it")
        rows = [row for run in runs.values() for row in run]
        known = dict.fromkeys(key for row in rows for key in row if _is_number(row[key]))
        plain = [key for key in known if not metrics.DIAGNOSTIC.fullmatch(key)]
        self.runs = runs
        self.by_layer = [name for name in layers.figures(rows) if name not in known]
        self.x = _choice(x or "step", known, "--x", plain)
        if len(runs) > 1 and (name := next((y for y in ys if y in self.by_layer), None)):
            raise UserError(
                f"{name} has a line for each layer; give one run, or one layer as in "
                f"--y=blocks.0.{name}"
            )
        ys = ys or ["loss", *self.by_layer * (len(runs) == 1)]
        offered = [*plain, *self.by_layer]
        self.ys = [_choice(y, [*known, *self.by_layer], "--y", offered) for y in ys]

    def draw(self, axes: Axes, y: str) -> Points:
        if y in self.by_layer:
            (rows,) = self.runs.values()
            return layers.draw(axes, rows, self.x, y, layers.depth_of(rows))
        lines = {
            name: [(row[self.x], row[y]) for row in run if _is_number(row.get(self.x), row.get(y))]
            for name, run in self.runs.items()
        }
        for index, (name, points) in enumerate(lines.items()):
            look = sweeps.line_look(index)
            look["markersize"] = 3 if len(points) <= MOST_MARKED else 0
            if points:
                axes.plot(*zip(*points, strict=True), label=style.label(name), **look)
        return lines


class _Sweeps:
    """A point is the mean over seeds at its best rate, or at each rate if that is drawn."""

    def __init__(
        self, sources: Mapping[str, list[Row]], x: str | None, ys: Sequence[str], by: Sequence[str]
    ) -> None:
        rows = [row for sweep in sources.values() for row in sweep]
        if all(row["status"] == "diverged" for row in rows):
            raise UserError("every run of the sweep diverged, so there is nothing to draw")
        keys = dict.fromkeys(key for row in rows for key in _settings(row))
        # Whoever mistypes a key most likely wants one that differs between the points.
        varied = [key for key in keys if len({_text(_settings(row).get(key)) for row in rows}) > 1]
        offered = dict.fromkeys([*rows[0]["point"], *SIZES, *varied])
        budgets = [size for size, label in BUDGET_LABELS.items() if label in keys]
        x = x or (budgets[0] if budgets else "state_bytes")
        self.x = _choice(ALIASES.get(x, x), keys, "--x", offered)
        by = [_choice(ALIASES.get(key, key), keys, "--by", offered) for key in by]

        self.tokenizers_differ = summary.tokenizers_differ(rows)
        scores = dict.fromkeys(name for row in rows for name in _score_names(row))
        ys = [y if y in scores else ALIASES.get(y, y).replace(".", "_", 1) for y in ys]
        self.ys = [_choice(y, scores, "--y") for y in ys] or [summary.headline(rows)]
        if self.tokenizers_differ and self.ys[0] not in scores:
            raise UserError(
                "the tokenizers differ, and these rows have no bits per byte; delete each sweep's "
                "rows/ and run it again to score its runs anew"
            )

        self.lines: dict[str, sweeps.Line] = collections.defaultdict(list)
        every_rate = "learning_rate" in (self.x, *by)
        for source, sweep in sources.items():
            names = by or _line_keys(sweep, self.x)
            for result in _each_rate(sweep) if every_rate else summary.results(sweep):
                settings = _settings(result.rows[0])
                parts = [_part(key, result.rows[0]) for key in names if key in settings]
                if len(sources) > 1 or not parts:
                    parts.insert(0, source)
                line = self.lines[", ".join(parts)]
                if self.x in ("flops", "steps", "seconds"):  # These differ between seeds.
                    line.append((result.spread(self.x)[0], result))
                elif self.x in settings:
                    line.append((settings[self.x], result))
        numeric = all(_is_number(place) for line in self.lines.values() for place, _ in line)
        for line in self.lines.values():
            if numeric:
                line.sort(key=lambda point: point[0])
            else:
                line[:] = [(terminal.printable(_text(place)), result) for place, result in line]

    def draw(self, axes: Axes, y: str) -> Points:
        lines = {
            name: [(place, result) for place, result in line if not math.isnan(result.spread(y)[0])]
            for name, line in self.lines.items()
        }
        sweeps.draw_lines(axes, lines, y)
        if self.tokenizers_differ and ("loss" in y or "perplexity" in y):
            axes.set_ylabel(f"{axes.get_ylabel()}\n(not comparable: the tokenizers differ)")
        return {
            name: [(place, result.spread(y)[0]) for place, result in line]
            for name, line in lines.items()
        }


def _each_rate(rows: list[Row]) -> Iterator[Result]:
    """Where each rate is drawn, the grid shows, and each rate has its own ending."""
    rows = [row | {"capped": row.get("ended") == "cap", "at_edge": False} for row in rows]
    for rate in dict.fromkeys(row["learning_rate"] for row in rows):
        yield from summary.results(row for row in rows if row["learning_rate"] == rate)


def _line_keys(rows: list[Row], x: str) -> list[str]:
    """The labels that tell lines apart: all but the one along which a line runs."""
    labels = list(dict.fromkeys(label for row in rows for label in row["point"]))
    varied = [k for k in labels if len({_text(_settings(row).get(k)) for row in rows}) > 1]
    if x in labels or x == "learning_rate":
        return [label for label in varied if label != x]
    if BUDGET_LABELS.get(x) in varied:
        return [label for label in varied if label != BUDGET_LABELS[x]]

    def moves_x(label: str) -> bool:
        places = collections.defaultdict(set)
        for row in rows:
            others = _text({k: v for k, v in row["point"].items() if k != label})
            places[others].add(_text(_settings(row).get(x)))
        return any(len(found) > 1 for found in places.values())

    numeric = [k for k in varied if all(_is_number(row["point"].get(k, 0)) for row in rows)]
    along = next(filter(moves_x, reversed(numeric)), None)
    return [label for label in varied if label != along]


def _settings(row: Row) -> dict[str, Any]:
    """A mixer that no layer uses has no settings."""
    model = row["config"].get("model", {})
    used = {k: v for k, v in model.get("mixers", {}).items() if k in model.get("layers", ())}
    config = row["config"] | {"model": model | {"mixers": used}}
    sizes = {key: row[key] for key in SIZES if key in row}
    return dict(_flattened(config)) | sweeps.as_measured(row) | sizes


def _score_names(row: Row) -> Iterator[str]:
    for split in "test", "validation", "longer":
        for name, value in _flattened(row.get(split) or {}, f"{split}_"):
            if _is_number(value) and "by_distance" not in name:
                yield name
    yield from (size for size in SIZES if size in row)


def _flattened(value: dict | list, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if not isinstance(item, dict):
            yield f"{prefix}{key}", item
        if isinstance(item, dict | list):
            yield from _flattened(item, f"{prefix}{key}.")


def _part(key: str, row: Row) -> str:
    """Of a line's name. A name speaks for itself, but a number needs its key."""
    value = _settings(row)[key]
    if isinstance(value, str | list):
        return _text(value)
    missed = {BUDGET_LABELS[size]: size for size in summary.missed_budgets(row)}
    return f"{missed.get(key, key).removeprefix('model.').removeprefix('mixers.')}={_text(value)}"


def _text(value: Any) -> str:
    if isinstance(value, list):
        return "+".join(map(_text, value))
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def _is_number(*values: Any) -> bool:
    return all(type(value) in (int, float) and math.isfinite(value) for value in values)


def _choice(key: str, known: Collection[str], flag: str, offered: Collection[str] = ()) -> str:
    """`key`, or the only one that ends with it."""
    endings = [name for name in known if name.endswith(f".{key}")]
    if key in known or len(endings) == 1:
        return key if key in known else endings[0]
    close = endings or difflib.get_close_matches(key, known, n=2)
    listed = list(dict.fromkeys([*close, *(offered or known)]))
    if len(listed) > MOST_LISTED:
        listed[MOST_LISTED:] = ["..."]
    if offered and any(name.startswith("model.") for name in known):
        listed.append("or any config key")
    raise UserError(f"{flag} cannot be {key!r}; use one of {', '.join(listed)}")


def _scale(axes: Axes, x: str, y: str, lines: Points, log: str, is_sweep: bool) -> None:
    points = [point for line in lines.values() for point in line]
    places = sorted({place for place, _ in points})
    numeric = _is_number(places[0])
    logarithmic = log if log in ("x", "y", "xy") else ""
    ratio = 4 if x in _SPREAD_WIDELY else 8
    if log == "auto" and is_sweep and numeric and 0 < ratio * places[0] <= places[-1]:
        logarithmic = "x"
    if log == "auto" and y in layers.SIZES and any(height > 0 for _, height in points):
        logarithmic = "y"
    shown: dict[Literal["x", "y"], tuple[str, list]] = {
        "x": (x, places),
        "y": (y, [height for _, height in points]),
    }
    for letter, (name, values) in shown.items():
        if letter in logarithmic:
            if not any(_is_number(value) and value > 0 for value in values):
                raise UserError(f"{name} has no positive number for a log axis; use --log=none")
            style.log_axis(axes, letter)
        elif all(type(value) is int for value in values):
            axis = getattr(axes, f"{letter}axis")
            axis.set_major_locator(ticker.MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]))
            axis.set_major_formatter(style.SHORT_NUMBERS)
    if is_sweep and numeric and len(places) <= MOST_TICKS and x not in SIZES[:-1]:
        axes.xaxis.set_major_locator(ticker.FixedLocator(places))
    if not numeric:
        axes.margins(x=0.5 / len(places))
        if sum(map(len, places)) > 45:
            axes.tick_params("x", labelrotation=90)


def _read(path: epath.Path) -> tuple[type[_Runs | _Sweeps], list[Row]]:
    """Only JSON is read, so a user's mixer need not be importable."""
    if not path.exists():
        raise storage.missing("there is no", path, "give the folder of a run or of a sweep")
    found: tuple[type[_Runs | _Sweeps], list[Row]]
    if not path.is_dir():
        is_sweep = path.name.startswith(ROWS) or migrations.declares(path, "sweep row")
        is_sweep |= path.suffix != ".jsonl"  # Compressed rows; anything else is refused there.
        found = (_Sweeps, read_rows(path)) if is_sweep else (_Runs, metrics.read_rows(path))
    elif (path / ROWS).exists():
        found = _Sweeps, read_rows(path / ROWS)
    elif (path / "rows").is_dir():  # A sweep that has not yet ended.
        found = _Sweeps, summary.marked(RowFolder(path / "rows").rows())
    elif (path / METRICS).exists():
        found = _Runs, metrics.read_rows(path / METRICS)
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
