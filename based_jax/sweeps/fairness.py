"""The fair protocol: which rates a point tries, and which results it cannot vouch for."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence

from based_jax.config.schema import Config
from based_jax.sweeps.rows import Row, best_rate, by_point

EXTRA_RATES, LONE_RATE_STEP, TIE = 6, 2, 0.005
STOP_GAIN, EVALUATIONS, GRACE = 0.01, 40, 8


def with_stopping(config: Config) -> Config:
    """`train.steps` becomes the cap. What the config says of stopping stands."""
    train = config.train
    train = dataclasses.replace(
        train,
        stop_gain=train.stop_gain or STOP_GAIN,
        eval_every=train.eval_every or max(1, train.steps // EVALUATIONS),
        min_steps=train.min_steps or train.steps // GRACE,
    )
    return dataclasses.replace(config, train=train)


def search(
    given: Sequence[float], stored: Callable[[float], Row | None]
) -> dict[float, Row | None]:
    """The rates to try, in order, as far as their rows determine them. One still due has None."""

    def standing(rate: float) -> Row | None:
        # A run that lost to a rate which this search lacks has to go on.
        row = stored(rate)
        return row if row and row.get("behind", rate) in rates else None

    # The middle is likeliest to be good, and an early leader stops the others soonest.
    grid = sorted(given)
    rates = sorted(grid, key=lambda rate: abs(grid.index(rate) - len(grid) / 2 + 0.25))
    found = {rate: standing(rate) for rate in rates}
    while all(found.values()) and len(rates) < len(given) + EXTRA_RATES:
        rows = list(filter(None, found.values()))
        if not _at_edge(rows) or (rate := _beyond(best_rate(rows), sorted(rates))) in rates:
            break
        rates.append(rate)
        found[rate] = standing(rate)
    return found


def leader(rows: Iterable[Row | None]) -> Row | None:
    """The best of the runs that were trained to their end."""
    whole = {r["learning_rate"]: r for r in rows if r and r.get("ended") not in (None, "behind")}
    return whole[best_rate(list(whole.values()))] if whole else None


def marked(rows: list[Row]) -> list[Row]:
    """Where runs may level off, each row says whether its point is `capped` or `at_edge`."""
    marks: dict[int, Row] = {}
    for group in by_point(rows):
        if any("ended" in row for row in group):
            rate = best_rate(group)
            ends = {row.get("ended") for row in group if row["learning_rate"] == rate}
            # No other rate can improve on one that solves the task with every seed.
            at_edge = _at_edge(group) and ends != {"solved"}
            marks |= dict.fromkeys(map(id, group), {"capped": "cap" in ends, "at_edge": at_edge})
    return [row | marks.get(id(row), {}) for row in rows]


def _at_edge(rows: list[Row]) -> bool:
    """Whether the best rate is the highest or the lowest, and no inner one is level with it."""
    best, rates = best_rate(rows), [row["learning_rate"] for row in rows]
    if min(rates) < best < max(rates):
        return False
    scores = {(row["learning_rate"], row["seed"]): _score(row) for row in rows}
    return not any(
        min(rates) < rate < max(rates) and score > scores.get((best, seed), math.inf) - TIE
        for (rate, seed), score in scores.items()
    )


def _score(row: Row) -> float:
    scores = row["validation"] or {}
    return -math.inf if scores.get("loss") is None else scores.get("accuracy", -scores["loss"])


def _beyond(edge: float, grid: list[float]) -> float:
    """One more step of the grid, to three figures."""
    inner = edge / LONE_RATE_STEP if len(grid) == 1 else grid[1 if edge == grid[0] else -2]
    return float(f"{edge * edge / inner:.3g}")
