"""The one plotting style."""

import io
import os
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from based_jax import storage

STYLE: Any = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "text.parse_math": False,  # Labels hold users' names, dollar signs and all.
}


def new_figure(panels: int = 1) -> tuple[Figure, list[Any]]:
    """A row of panels, on no screen."""
    matplotlib.rcParams.update(STYLE)
    figure = Figure(figsize=(1 + 5 * panels, 4), layout="constrained")
    return figure, list(figure.subplots(1, panels, squeeze=False)[0])


def save_figure(figure: Figure, path: str | os.PathLike) -> None:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    storage.write_atomically(storage.resolve(path), image.getvalue())
