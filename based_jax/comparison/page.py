"""A comparison as one HTML file, which loads nothing and runs no script."""

import collections
import math
import pathlib
from typing import Any

import jinja2

from based_jax.comparison import facts, figures, tables, verdicts
from based_jax.comparison.tables import mean

_TEMPLATE = pathlib.Path(__file__).with_name("page.html")


def html(results: dict[str, Any]) -> str:
    """Jinja escapes every value, so a name stays text."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["grouped"] = "{:,.0f}".format
    template = environment.from_string(_TEMPLATE.read_text(encoding="utf-8"))
    cells = tables.cells(results)
    helpers = {"tables": tables, "figures": figures, "facts": facts, "bar": _bar}
    return template.render(
        **results,
        **helpers,
        tally=_tally(results),
        least=verdicts.LEAST_DIFFERENCE,
        markdown=tables.markdown(cells),
        latex=tables.latex(cells),
    )


def _tally(results: dict[str, Any]) -> list[dict[str, list[str]]]:
    """For each baseline, the tasks under each verdict at the training length."""
    tally: list[dict[str, list[str]]] = [
        collections.defaultdict(list) for _ in results["models"][1:]
    ]
    for task in results["tasks"]:
        for found, (word, _) in zip(tally, task["verdicts"]["1"], strict=True):
            found[word].append(task["title"])
    return tally


def _bar(task: dict[str, Any], scores: dict[str, Any]) -> float:
    """In percent. On text the best model has a whole bar, and one half a bit behind has none."""
    if math.isnan(value := mean(scores["by_factor"]["1"])):
        return 0
    if task["shortcut"]:
        return round(100 * value, 1)
    means = (mean(other["by_factor"]["1"]) for other in task["scores"])
    return round(max(0, 100 - 200 * (value - min(x for x in means if not math.isnan(x)))), 1)
