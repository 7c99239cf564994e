"""The one plotting style."""

import io
import os
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.figure import Figure

from based_jax.system import storage

STYLE: Any = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "text.parse_math": False,  # Labels hold users' names, dollar signs and all.
}


def new_figure(
    panels: int = 1, columns: int = 3, panel_size: tuple[float, float] = (5, 4)
) -> tuple[Figure, list[Any]]:
    """A grid of panels, on no screen."""
    matplotlib.rcParams.update(STYLE)
    rows, columns = -(-panels // columns), min(panels, columns)
    figure = Figure(
        figsize=(1 + panel_size[0] * columns, panel_size[1] * rows), layout="constrained"
    )
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(panels)]


def label(text: str) -> str:
    """A legend would leave out a label that starts with an underscore."""
    return f" {text}" if text.startswith("_") else text


def plain_log_labels(axis: Any) -> None:
    """Labels a logarithmic axis with ordinary numbers, since `STYLE` turns formulas off."""
    least, most = axis.get_view_interval()
    axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if most < 300 * least else (1,)))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:,.12g}"))
    axis.set_minor_formatter(ticker.NullFormatter())


def save_figure(figure: Figure, path: str | os.PathLike) -> None:
    image = io.BytesIO()
    # By this name a later command knows that the file is ours to replace.
    figure.savefig(image, format="png", dpi=130, metadata={"Software": "based-jax"})
    storage.write_atomically(storage.resolve(path), image.getvalue())
