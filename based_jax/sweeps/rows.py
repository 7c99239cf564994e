"""A sweep's results: one row for each run, from which every choice and plot follows."""

import collections
import json
import math
import statistics
from collections.abc import Callable, Iterable
from typing import Any

from etils import epath

from based_jax.config.loading import from_fields
from based_jax.config.schema import Config
from based_jax.data.own_files import check_replaceable
from based_jax.data.records import json_records
from based_jax.sweeps.identity import run_id
from based_jax.system import hosts, storage
from based_jax.system.locking import sole_writer
from pallas_kernels.errors import UserError

FORMAT, FORMAT_VERSION = "based-jax sweep row", 1
Row = dict[str, Any]
# A point that is sized to a budget of one of these has that budget as a label.
BUDGET_LABELS = {"state_bytes": "state_budget", "parameters": "parameter_budget"}
_KEYS = {"point", "config", "learning_rate", "seed", "status", "validation", "test", "state_bytes"}


class RowFolder:
    """A file for each row, so that many machines can write, and a kill tears none."""

    def __init__(self, path: epath.Path) -> None:
        self.path = path

    def read(self) -> dict[str, Row]:
        """By the id of each row's config."""
        return {run_id(from_fields(Config, row["config"])): row for row in self.rows()}

    def rows(self) -> list[Row]:
        paths = [path for path in storage.children(self.path) if path.suffix == ".json"]
        paths = [path for path in paths if not path.name.startswith(".")]
        return [_checked(storage.read_json(path), path) for path in paths]

    def adopt(self, rows: Iterable[Row]) -> None:
        """Takes in published rows, and replaces none of its own."""
        own = self.read()
        for row in rows:
            if (name := run_id(from_fields(Config, row["config"]))) not in own:
                self.write(name, row)

    def write(self, name: str, row: Row) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        storage.write_atomically(self.path / f"{name}.json", _line(row))


def publish(
    rows: list[Row], workdir: epath.Path, draw: Callable[[list[Row], epath.Path], None]
) -> None:
    """Writes rows.jsonl and calls `draw(rows, workdir)`, while no other machine does."""
    if hosts.is_first() and rows:
        with sole_writer(workdir, wait=True):
            check_own_rows(workdir)
            storage.write_atomically(workdir / "rows.jsonl", "".join(map(_line, rows)))
            draw(rows, workdir)


def check_own_rows(workdir: epath.Path) -> None:
    """Raises if `publish` would replace a file that is not a sweep's."""
    check_replaceable(workdir / "rows.jsonl", "sweep row")


def read_rows(path: epath.Path) -> list[Row]:
    """Reads what `publish` wrote, compressed or not."""
    return [_checked(row, f"{path}, line {number},") for number, row in json_records(path)]


def best_rate(rows: list[Row]) -> float:
    """For one point's rows: the rate that validates best, on the seeds that every rate has."""
    by_rate: dict[float, dict[int, Row]] = collections.defaultdict(dict)
    for row in rows:
        by_rate[row["learning_rate"]][row["seed"]] = row
    seeds = set.intersection(*map(set, by_rate.values()))

    def merit(rate: float) -> tuple[float, ...]:
        runs = [by_rate[rate][seed] for seed in seeds]
        scores = [run["validation"] or {} for run in runs]
        losses = [math.inf if s.get("loss") is None else s["loss"] for s in scores]
        whole = all("behind" not in run for run in runs)
        # Runs that stop at the same accuracy differ in their scores only by chance.
        wait = sum(run["steps"] if run.get("ended") == "solved" else math.inf for run in runs)
        return whole, -wait, sum(s.get("accuracy", 0) for s in scores), -sum(losses), -rate

    return max(by_rate, key=merit)


def by_point(rows: Iterable[Row]) -> list[list[Row]]:
    points = collections.defaultdict(list)
    for row in rows:
        points[json.dumps(row["point"], sort_keys=True)].append(row)
    return list(points.values())


def chosen(rows: Iterable[Row]) -> list[list[Row]]:
    """For each point, its rows at its best rate: one for each seed."""
    points = [(group, best_rate(group)) for group in by_point(rows)]
    return [[row for row in group if row["learning_rate"] == rate] for group, rate in points]


def spread(seeds: list[Row], measure: Callable[[Row], float]) -> tuple[float, float, float]:
    """The mean, least and greatest over the seeds that did not diverge; NaN if all did."""
    values = [measure(row) for row in seeds if row["status"] == "finished"] or [math.nan]
    return statistics.fmean(values), min(values), max(values)


def headline(row: Row) -> tuple[str, float]:
    """The name and value of a finished run's main score."""
    split = "test" if row["test"] else "validation"
    score = "accuracy" if "accuracy" in row[split] else "perplexity"
    # JSON has no infinity, so a perplexity that overflowed is stored as null.
    return f"{split}_{score}", math.inf if row[split][score] is None else row[split][score]


def summary(rows: Iterable[Row]) -> list[Row]:
    """A line for each point, to print."""
    lines = []
    for seeds in chosen(rows):
        first, finished = seeds[0], [row for row in seeds if row["status"] == "finished"]
        line = dict(first["point"])
        if fits := (first.get("budgets") or {}).values():
            sizes = [f"{fit['key'].rpartition('.')[2]}={fit['size']}" for fit in fits]
            sizes += [f"mlp_width={fit['mlp_width']}" for fit in fits if "mlp_width" in fit]
            line["sized"] = " ".join(sizes)
        line |= {k: first[k] for k in ("parameters", "state_bytes", "learning_rate")}
        line |= {"seeds": len(finished), "diverged": len(seeds) - len(finished)}
        if finished:
            mean, least, most = spread(seeds, lambda row: headline(row)[1])
            line |= {headline(finished[0])[0]: mean, "least": least, "most": most}
        lines.append(line | {k: first[k] for k in ("capped", "at_edge", "warning") if k in first})
    return lines


def _line(row: Row) -> str:
    stamped = {"format": FORMAT, "format_version": FORMAT_VERSION} | row
    return json.dumps(storage.finite(stamped), separators=(",", ":")) + "\n"


def _checked(row: Any, source: object) -> Row:
    storage.check_format(row, source, FORMAT, FORMAT_VERSION)
    if missing := _KEYS - row.keys():
        raise UserError(
            f"{source} lacks {min(missing)}; restore it, or delete it to repeat its run"
        )
    return row
