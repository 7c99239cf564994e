"""From rows to each model's scores on a task, and from two models' scores to a verdict."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from based_jax.comparison.jobs import FACTORS
from based_jax.runs import summary
from based_jax.runs.rows import Row
from based_jax.sweeps.student import critical

Scores = dict[str, Any]
# In accuracy or in bits per byte. Runs that stop once they solve a task differ by chance.
LEAST_DIFFERENCE = 0.02


def scores(rows: list[Row]) -> Scores:
    """Of one model on one task, at the rate that validated best."""
    result, *other_states = summary.results(rows)
    name = summary.headline(result.rows, per_byte=True)
    metric, first = name.partition("_")[2], result.rows[0]
    by_factor = {"1": result.scores(name)}
    by_factor |= {str(factor): result.scores(f"longer_{factor}.{metric}") for factor in FACTORS}
    by_state = [(r.rows[0]["state_bytes"], r.scores(name)) for r in (result, *other_states)]
    searched = [row for row in rows if row["point"] == first["point"]]
    return {
        "metric": name,
        "by_factor": by_factor,
        "by_state": sorted(by_state) if other_states else by_state,
        "learning_rate": first["learning_rate"],
        "steps": [row["steps"] for row in result.rows],
        "capped": any(row.get("ended") == "cap" for row in result.rows),
        "diverged": sum(row["status"] == "diverged" for row in result.rows),
        "at_edge": first.get("at_edge", summary.at_edge(searched)),
    }


def verdict(mine: Scores, theirs: Scores, factor: int) -> tuple[str, str]:
    """`better`, `worse` or `undecided`, and why. It is Welch's test at 95%, over the seeds."""
    first, second = (one["by_factor"][str(factor)] for one in (mine, theirs))
    if mine["capped"] or theirs["capped"]:
        return "undecided", "a run met its cap"
    if min(len(first), len(second)) < 2:
        return "undecided", "one seed has no spread"
    if not all(x is not None and math.isfinite(x) for x in (*first, *second)):
        return "undecided", "a run diverged or has no score"
    lead = statistics.fmean(first) - statistics.fmean(second)
    lead *= 1 if mine["metric"].endswith("accuracy") else -1
    if abs(lead) < LEAST_DIFFERENCE:
        return "undecided", f"they differ by less than {LEAST_DIFFERENCE}"
    if abs(lead) <= _margin(first, second):
        return "undecided", "the seeds vary as much"
    return "better" if lead > 0 else "worse", "beyond the seeds' spread"


def _margin(*samples: Sequence[float]) -> float:
    parts = [(statistics.variance(x) / len(x), len(x) - 1) for x in samples]
    if not (variance := sum(part for part, _ in parts)):
        return 0
    freedom = variance**2 / sum(part**2 / count for part, count in parts)
    return critical(freedom) * variance**0.5
