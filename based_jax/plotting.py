"""The one plotting style."""

import io
import os
from typing import Any

import matplotlib
from matplotlib import ticker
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


def new_figure(panels: int = 1, columns: int = 3) -> tuple[Figure, list[Any]]:
    """A grid of panels, on no screen."""
    matplotlib.rcParams.update(STYLE)
    rows, columns = -(-panels // columns), min(panels, columns)
    figure = Figure(figsize=(1 + 5 * columns, 4 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(panels)]


def plain_log_labels(axis: Any) -> None:
    """Labels a logarithmic axis with ordinary numbers, since `STYLE` turns formulas off."""
    axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
    axis.set_minor_formatter(ticker.NullFormatter())


def save_figure(figure: Figure, path: str | os.PathLike) -> None:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    storage.write_atomically(storage.resolve(path), image.getvalue())
