"""Turns runs' metrics, or sweeps' rows, into the lines of a plot."""

import collections
import difflib
import json
import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from based_jax.sweeps.rows import BUDGET_LABELS, Row, chosen, headline
from based_jax.system import terminal
from pallas_kernels.errors import UserError

SIZES = ("state_bytes", "parameters", "flops", "steps", "seconds", "learning_rate")
ALIASES = {"state": "state_bytes", "optimizer.learning_rate": "learning_rate"}
MOST_LISTED = 24


class Panel(NamedTuple):
    """Each line's points are (x, mean, least, greatest). A sweep's `rows` are (x, mean, row)."""

    x: str
    y: str
    lines: dict[str, list[tuple[Any, float, float, float]]]
    rows: Sequence[tuple[Any, float, Row]] = ()


def of_runs(runs: Mapping[str, list[Row]], x: str | None, ys: Sequence[str]) -> Iterator[Panel]:
    rows = [row for run in runs.values() for row in run]
    known = dict.fromkeys(key for row in rows for key, value in row.items() if is_number(value))
    x = _choice(x or "step", known, "--x")
    for y in (_choice(y, known, "--y") for y in ys or ["loss"]):
        lines = {
            name: [(r[x], r[y], r[y], r[y]) for r in run if is_number(r.get(x), r.get(y))]
            for name, run in runs.items()
        }
        yield _panel(x, y, lines)


def of_sweeps(
    sweeps: Mapping[str, list[Row]], x: str | None, ys: Sequence[str], by: Sequence[str]
) -> Iterator[Panel]:
    """A point is the mean over seeds at its best rate, or at each rate if that is drawn."""
    rows = [row for sweep in sweeps.values() for row in sweep]
    finished = [row for row in rows if row["status"] == "finished"]
    if not finished:
        raise UserError("every run of the sweep diverged, so there is nothing to draw")
    keys = dict.fromkeys(key for row in rows for key in _settings(row))
    # Whoever mistypes a key most likely wants one that differs between the points.
    varied = [k for k in keys if len({_text(_settings(row).get(k)) for row in rows}) > 1]
    offered = dict.fromkeys([*rows[0]["point"], *SIZES, *varied])
    labels = {label for row in rows for label in row["point"]}
    only_parameters = labels & {*BUDGET_LABELS.values()} == {BUDGET_LABELS["parameters"]}
    x = x or ("parameters" if only_parameters else "state_bytes")
    x = _choice(ALIASES.get(x, x), keys, "--x", offered)
    by = [_choice(ALIASES.get(key, key), keys, "--by", offered) for key in by]
    scores = dict.fromkeys(key for row in finished for key in _scores(row))
    for y in ys or [headline(finished[0])[0]]:
        y = _choice(ALIASES.get(y, y).replace(".", "_", y not in scores), scores, "--y")
        lines: dict[str, list] = collections.defaultdict(list)
        placed, every_rate = [], "learning_rate" in (x, *by)
        for source, sweep in sweeps.items():
            names = by or _line_keys(sweep, x)
            for seeds in _points(sweep, every_rate):
                settings = _settings(seeds[0])
                parts = [_part(key, settings[key]) for key in names if key in settings]
                line = lines[", ".join([source] * (len(sweeps) > 1 or not parts) + parts)]
                scored = (_scores(row) for row in seeds if row["status"] == "finished")
                if (found := [one[y] for one in scored if y in one]) and x in settings:
                    place = settings[x]
                    if x in ("flops", "steps", "seconds"):  # These differ between seeds.
                        place = statistics.fmean(row[x] for row in seeds)
                    line.append((place, statistics.fmean(found), min(found), max(found)))
                    # Where each rate is drawn, the grid shows, and each has its own ending.
                    own = {"capped": any(row.get("ended") == "cap" for row in seeds)}
                    marks = seeds[0] | (own | {"at_edge": False} if every_rate else {})
                    placed.append((place, statistics.fmean(found), marks))
        if not all(is_number(place) for place, *_ in placed):
            placed = [(terminal.printable(_text(place)), mean, row) for place, mean, row in placed]
        yield _panel(x, y, _ordered(lines))._replace(rows=placed)


def is_number(*values: Any) -> bool:
    return all(type(value) in (int, float) and math.isfinite(value) for value in values)


def _panel(x: str, y: str, lines: dict[str, list]) -> Panel:
    if not any(lines.values()):
        raise UserError(f"no row has both {x} and {y}; choose another --x or --y")
    for name in (name for name, points in lines.items() if not points):
        terminal.warn(f"{name} has no {y} against {x}, so it is left out.")
    return Panel(x, y, lines)


def _ordered(lines: Mapping[str, list]) -> dict[str, list]:
    """Along x if it is a number throughout; otherwise x is a name, in the sweep's own order."""
    if all(is_number(point[0]) for points in lines.values() for point in points):
        return {name: sorted(points) for name, points in lines.items()}
    return {name: [(_text(p[0]), *p[1:]) for p in points] for name, points in lines.items()}


def _points(rows: list[Row], every_rate: bool) -> list[list[Row]]:
    if not every_rate:
        return chosen(rows)
    rates = dict.fromkeys(row["learning_rate"] for row in rows)
    return [
        seeds for rate in rates for seeds in chosen(r for r in rows if r["learning_rate"] == rate)
    ]


def _line_keys(rows: list[Row], x: str) -> list[str]:
    """The labels that tell lines apart: all but the one along which a line runs."""
    labels = list(dict.fromkeys(label for row in rows for label in row["point"]))
    varied = [k for k in labels if len({_text(row["point"].get(k)) for row in rows}) > 1]
    if x in labels or x == "learning_rate":
        return [label for label in varied if label != x]
    numeric = [k for k in varied if all(is_number(row["point"].get(k, 0)) for row in rows)]

    def moves_x(label: str) -> bool:
        places = collections.defaultdict(set)
        for row in rows:
            others = _text({k: v for k, v in row["point"].items() if k != label})
            places[others].add(_text(_settings(row).get(x)))
        return any(len(found) > 1 for found in places.values())

    along = [BUDGET_LABELS.get(x), *reversed(numeric)]
    along = [label for label in along if label in numeric and moves_x(label or "")][:1]
    return [label for label in varied if label not in along]


def _settings(row: Row) -> dict[str, Any]:
    """A mixer that no layer uses has no settings."""
    model = row["config"].get("model", {})
    used = {k: v for k, v in model.get("mixers", {}).items() if k in model.get("layers", ())}
    config = row["config"] | {"model": model | {"mixers": used}}
    return dict(_flattened(config)) | row["point"] | {k: row[k] for k in SIZES if k in row}


def _scores(row: Row) -> dict[str, Any]:
    splits = {split: row[split] or {} for split in ("test", "validation")}
    scores = {f"{split}_{k}": v for split in splits for k, v in _flattened(splits[split])}
    scores = {k: v for k, v in scores.items() if "by_distance" not in k}
    return {k: v for k, v in (scores | {k: row.get(k) for k in SIZES}).items() if is_number(v)}


def _flattened(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        if not isinstance(item, dict):
            yield f"{prefix}{key}", item
        if isinstance(item, dict | list):
            yield from _flattened(item, f"{prefix}{key}.")


def _part(key: str, value: Any) -> str:
    """A name speaks for itself, but a number needs its key."""
    short = key.removeprefix("model.").removeprefix("mixers.")
    return _text(value) if isinstance(value, str | list) else f"{short}={_text(value)}"


def _text(value: Any) -> str:
    if isinstance(value, list):
        return "+".join(map(_text, value))
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def _choice(key: str, known: Collection[str], flag: str, offered: Collection[str] = ()) -> str:
    """`key`, or the only one that ends with it."""
    endings = [name for name in known if name.endswith(f".{key}")]
    if key in known or len(endings) == 1:
        return key if key in known else endings[0]
    close = endings or difflib.get_close_matches(key, known, n=2)
    listed = list(dict.fromkeys([*close, *(offered or known)]))
    more = ", or any config key" if offered else ", ..." * (len(listed) > MOST_LISTED)
    raise UserError(f"{flag} cannot be {key!r}; use one of {', '.join(listed[:MOST_LISTED])}{more}")
