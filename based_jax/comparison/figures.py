"""The curves of a comparison's page. They hold none of the user's text, which the page shows."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes

from based_jax.comparison.tables import unit
from based_jax.plots import style

# Okabe and Ito's, which readers who are colour-blind can tell apart. The first is the user's.
_COLOURS = "#d55e00", "#0072b2", "#009e73", "#cc79a7", "#555555", "#e69f00", "#56b4e9"
_MARKERS = {"o": "●", "s": "■", "D": "◆", "^": "▲", "v": "▼", "*": "★"}


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def sign(index: int) -> str:
    return [*_MARKERS.values()][index % len(_MARKERS)]


def by_length(task: dict[str, Any]) -> str:
    with style.styled():
        axes = _panel(task, "tokens; the first is the training length")
        for index, scores in enumerate(task["scores"]):
            _curve(axes, index, task["lengths"], list(scores["by_factor"].values()))
        if task["shortcut"]:
            axes.plot(task["lengths"], [100 * x for _, x in task["shortcut"]], ":", color="0.3")
        style.log_axis(axes, "x", task["lengths"])
        return _address(axes)


def by_state(task: dict[str, Any]) -> str:
    with style.styled():
        axes = _panel(task, "state, in bytes")
        for index, scores in enumerate(task["scores"]):
            _curve(axes, index, *zip(*scores["by_state"], strict=True))
        style.log_axis(axes, "x")
        return _address(axes)


def _panel(task: dict[str, Any], label: str) -> Axes:
    _, (axes,) = style.new_figure(panel_size=(2.8, 2.7))
    axes.set(xlabel=label, ylabel=unit(task))
    if task["shortcut"]:
        axes.set_ylim(-3, 103)
    return axes


def _curve(axes: Axes, index: int, places: Sequence[float], seeds: Sequence[list]) -> None:
    """Means, with a bar from the worst seed to the best."""
    scale = 100 if "%" in axes.get_ylabel() else 1
    values = [scale * np.array(one, float) for one in seeds]
    look: Any = {"color": colour(index), "zorder": 3 - bool(index)}
    marker = [*_MARKERS][index % len(_MARKERS)]
    axes.plot(
        places, [x.mean() for x in values], marker=marker, lw=1.3 if index else 2.5, ms=5, **look
    )
    axes.vlines(places, [x.min() for x in values], [x.max() for x in values], lw=1, **look)


def _address(axes: Axes) -> str:
    image = io.BytesIO()
    figure: Any = axes.figure
    with matplotlib.rc_context({"svg.hashsalt": "based-jax"}):
        figure.savefig(image, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type"]))
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
