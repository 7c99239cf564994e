"""A comparison's scores as a table for a README and for a paper."""

import math
import re
import statistics
from typing import Any

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
_LATEX |= {"±": r"$\pm$", "×": r"$\times$", "†": r"$^\dagger$", "₃": "$_3$", "₅": "$_5$"}
_LATEX |= {sign: "\\" + sign for sign in "&%$#_{}"}


def mean(values: list[float | None]) -> float:
    """NaN if a score is missing or was not finite."""
    return statistics.fmean(math.nan if x is None else x for x in values)


def figure(scores: dict[str, Any], factor: str) -> str:
    """The mean over the seeds, and their standard deviation."""
    values = scores["by_factor"][factor]
    if math.isnan(mean(values)):
        return "diverged" if scores["diverged"] else "not scored"
    scale, digits = (100, 1) if scores["metric"].endswith("accuracy") else (1, 3)
    text = f"{scale * mean(values):.{digits}f}"
    text += f" ± {scale * statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return text + "†" * scores["capped"]


def unit(task: dict[str, Any]) -> str:
    return "accuracy, %" if task["scores"][0]["metric"].endswith("accuracy") else "bits per byte"


def cells(results: dict[str, Any]) -> list[list[str]]:
    rows = [["Task", "Length", *(model["name"] for model in results["models"])]]
    for factor in results["tasks"][0]["verdicts"]:
        for task in results["tasks"]:
            title = f"{task['title']} ({unit(task)})"
            rows.append(
                [title, f"{factor}×", *(figure(scores, factor) for scores in task["scores"])]
            )
    for title, key in ("Parameters", "parameters"), ("State (bytes)", "state_bytes"):
        rows.append([title, "", *(f"{model[key]:,}" for model in results["models"])])
    return rows


def markdown(rows: list[list[str]]) -> str:
    escaped = [
        [re.sub(r"([\\`*_\[\]<>|$&~#!])", r"\\\1", _one_line(x)) for x in row] for row in rows
    ]
    head, *body = escaped
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *body])


def latex(rows: list[list[str]]) -> str:
    """It needs the package booktabs."""
    head, *body = (
        " & ".join(_one_line(x).translate(str.maketrans(_LATEX)) for x in row) + r" \\"
        for row in rows
    )
    start = rf"\begin{{tabular}}{{ll{'r' * (len(rows[0]) - 2)}}}"
    return "\n".join(
        [start, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    )


def _one_line(text: str) -> str:
    return " ".join(text.split())
