"""What a sweep's rows say: each point's best learning rate, and its scores over the seeds."""

import collections
import json
import math
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from based_jax.runs.rows import Row

# A point that is sized to a budget of one of these has that budget as a label.
BUDGET_LABELS = {"state_bytes": "state_budget", "parameters": "parameter_budget"}
# An edge of the grid must beat every inner learning rate by this much to count as one.
TIE = 0.005
_ACCURACIES = re.compile(r"accuracy|by_step|contains|score")


class Result(NamedTuple):
    """One point of a sweep, at the learning rate that validates best.

    Attributes:
        rows: one for each reported seed, whether or not it diverged.
        chose_rate: of several seeds, those on which the learning rates were compared. It is the
            tuning seed while that is all that has run.
    """

    rows: list[Row]
    chose_rate: frozenset[int] = frozenset()

    @property
    def labels(self) -> dict[str, Any]:
        return self.rows[0]["point"]

    def scores(self, name: str) -> list[float]:
        """Each seed's score, by a name such as `test_loss` or `test_sets.-1.accuracy`.

        A seed that diverged has an accuracy of 0 and an infinite loss. A missing score is NaN.
        """
        return [_score(row, name) for row in self.rows]

    def spread(self, name: str) -> tuple[float, float, float]:
        """The mean, least and greatest of those scores."""
        scores = self.scores(name)
        if any(map(math.isnan, scores)):
            return math.nan, math.nan, math.nan
        return statistics.fmean(scores), min(scores), max(scores)


def results(rows: Iterable[Row]) -> list[Result]:
    """A `Result` for each point, in the sweep's order."""
    found = []
    for group in by_point(rows):
        seeds = _reported(group)
        compared = {row["seed"] for row in group if row not in seeds} & {r["seed"] for r in seeds}
        standing_in = {row["seed"] for row in seeds if row.get("tuning")}
        found.append(Result(seeds, frozenset(compared if len(seeds) > 1 else standing_in)))
    return found


def summary(rows: Sequence[Row]) -> list[Row]:
    """A line for each point, as `based sweep` prints them."""
    per_byte = tokenizers_differ(rows)
    return [_line(result, per_byte) for result in results(rows)]


def headline(rows: Sequence[Row], per_byte: bool = False) -> str:
    """The name of the main score: on test data if every run has some, and else on validation."""
    finished = [row for row in rows if row["status"] == "finished"]
    if finished:
        has_test = all(row["test"] for row in finished)
        has_accuracy = "accuracy" in finished[0]["test" if has_test else "validation"]
    else:
        config = rows[0]["config"]
        has_test = config["task"] or config["data"]["test"]
        has_accuracy = config["task"] or config["data"]["classes"]
    split = "test" if has_test else "validation"
    if has_accuracy:
        return f"{split}_accuracy"
    if per_byte or tokenizers_differ(rows):
        return f"{split}_bits_per_byte"
    return f"{split}_perplexity"


def tokenizers_differ(rows: Iterable[Row]) -> bool:
    """If so, a token is not the same amount of text in all rows, and perplexity compares none."""
    texts = [row for row in rows if "data" in row["config"] and not row["config"].get("task")]
    tokenizers = {row["contents"].get("tokenizer") for row in texts}
    if None in tokenizers:
        tokenizers = {row["config"]["data"]["tokenizer"] for row in texts}
    return len(tokenizers) > 1


def missed_budgets(row: Row) -> dict[str, int]:
    """The measured `state_bytes` or `parameters`, where that is not close to the row's budget."""
    fits = row.get("budgets") or {}
    return {size: fit["measured"] for size, fit in fits.items() if not fit["close"]}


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


def marked(rows: list[Row]) -> list[Row]:
    """Where runs may level off, each row says whether its point is `capped` or `at_edge`."""
    marks: dict[int, Row] = {}
    for group in by_point(rows):
        if any("ended" in row for row in group):
            ends = {row.get("ended") for row in _reported(group)}
            # No other rate can improve on one that solves the task with every seed.
            in_doubt = at_edge(group) and ends != {"solved"}
            marks |= dict.fromkeys(map(id, group), {"capped": "cap" in ends, "at_edge": in_doubt})
    return [row | marks.get(id(row), {}) for row in rows]


def at_edge(rows: list[Row]) -> bool:
    """Whether the best rate is the highest or the lowest, and no inner one is level with it."""
    best = best_rate(rows)
    rates = [row["learning_rate"] for row in rows]
    if min(rates) < best < max(rates):
        return False
    scores = {(row["learning_rate"], row["seed"]): _validation_score(row) for row in rows}
    return not any(
        min(rates) < rate < max(rates) and score > scores.get((best, seed), math.inf) - TIE
        for (rate, seed), score in scores.items()
    )


def _reported(rows: list[Row]) -> list[Row]:
    """One point's runs at its best rate. A tuning seed stands in only until another has run."""
    rate = best_rate(rows)
    best = [row for row in rows if row["learning_rate"] == rate]
    return [row for row in best if not row.get("tuning")] or best


def _validation_score(row: Row) -> float:
    scores = row["validation"] or {}
    return -math.inf if scores.get("loss") is None else scores.get("accuracy", -scores["loss"])


def _score(row: Row, name: str) -> float:
    if name in row:
        return row[name]
    if row["status"] == "diverged":
        return 0.0 if _ACCURACIES.search(name) else math.inf
    split, _, path = name.partition("_")
    value: Any = row.get(split) or {}
    try:
        for key in [path] if path in value else path.split("."):
            value = value[int(key) if isinstance(value, list) else key]
    except (LookupError, TypeError):
        return math.nan
    if value is None:  # JSON has no infinity, so a perplexity that overflowed is stored as null.
        return math.inf if path in ("loss", "perplexity") else math.nan
    return value


def _line(result: Result, per_byte: bool) -> Row:
    first = result.rows[0]
    line = dict(result.labels)
    if fits := (first.get("budgets") or {}).values():
        sizes = [f"{fit['key'].rpartition('.')[2]}={fit['size']}" for fit in fits]
        sizes += [f"mlp_width={fit['mlp_width']}" for fit in fits if "mlp_width" in fit]
        line["sized"] = " ".join(sizes)
    if missed := [BUDGET_LABELS[size] for size in missed_budgets(first)]:
        # Without the budget's label, nothing groups this point with those that meet it.
        line["missed"] = " ".join(f"{label}={line[label]}" for label in missed)
        line |= dict.fromkeys(missed)
    line |= {key: first[key] for key in ("parameters", "state_bytes", "learning_rate")}
    line["seeds"] = len(result.rows)
    line["diverged"] = sum(row["status"] == "diverged" for row in result.rows)
    name = headline(result.rows, per_byte)
    line[name], line["least"], line["most"] = result.spread(name)
    if result.chose_rate:
        line["rate_chosen_on_seed"] = sorted(result.chose_rate)
        if others := [row for row in result.rows if row["seed"] not in result.chose_rate]:
            line["mean_of_other_seeds"] = Result(others).spread(name)[0]
    for factor in first.get("longer", ()):
        metric = name.partition("_")[2]
        line[f"{metric}_at_{factor}x"] = result.spread(f"longer_{factor}.{metric}")[0]
    scores = first.get(name.partition("_")[0]) or {}
    line |= {key: True for key in ("on_training_data", "on_validation_data") if key in scores}
    if per_byte and math.isnan(line[name]):
        line["unscored"] = "no bits per byte; delete rows/ to score the runs again"
    return line | {key: first[key] for key in ("capped", "at_edge", "warning") if key in first}
