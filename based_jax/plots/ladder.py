"""A ladder's losses, the law that fits them, and what it predicts."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from based_jax.plots import style

LADDER_PLOT = "ladder.png"


def draw(result: dict[str, Any], law: Callable[[float], tuple], path: str | os.PathLike) -> None:
    rungs, predictions = result["rungs"], result["predictions"]
    flops = [line["flops"] for line in rungs + predictions]
    grid = np.geomspace(min(flops), max(flops))
    loss, low, high = np.transpose([law(x) for x in grid])
    marks = [
        (rungs, "loss", "o", "C0", "trained and fitted"),
        (predictions, "loss", "D", "C1", "predicted"),
        (predictions, "measured", "x", "black", "trained, and not fitted"),
    ]
    with style.panels(path) as (axes,):
        axes.plot(grid, loss, color="C0", label="the fit")
        axes.fill_between(grid, low, high, color="C0", alpha=0.15, label="its 95% interval")
        for lines, key, marker, colour, label in marks:
            if points := [(line["flops"], line[key]) for line in lines if key in line]:
                axes.plot(*zip(*points, strict=True), marker, color=colour, label=label)
        for line in rungs + predictions:
            place = line["flops"], line["loss"]
            axes.annotate(str(line["width"]), place, (4, 6), textcoords="offset points")
        axes.set(xlabel="training FLOPs; each model is marked with its width")
        axes.set(ylabel=f"{result['score'].replace('_', ' ')} (nats per token)")
        style.log_axis(axes, "x")
