"""The one plotting style."""

import contextlib
import io
import os
import textwrap
from collections.abc import Iterator
from typing import Any

import matplotlib
from etils import epath
from matplotlib import ticker
from matplotlib.figure import Figure

from based_jax.system import storage, terminal

STYLE: Any = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "text.parse_math": False,  # Labels hold users' names, dollar signs and all.
}
SOFTWARE, LABEL_WIDTH, LEGEND_ROWS = "based-jax", 40, 20
SHORT_NUMBERS = ticker.FuncFormatter(
    lambda x, place: f"{x:,.12g}" if abs(x) < 1e5 else ticker.EngFormatter(sep="")(x)
)


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Goes around the drawing and saving of a figure, so a user's own plots keep their style."""
    with matplotlib.rc_context(STYLE):
        yield


def new_figure(
    panels: int = 1, columns: int = 3, panel_size: tuple[float, float] = (5, 4)
) -> tuple[Figure, list[Any]]:
    """A grid of panels, on no screen."""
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


def readable_log_labels(axis: Any) -> None:
    """`plain_log_labels` for any range: even steps if it is narrow, and short large numbers."""
    plain_log_labels(axis)
    least, most = axis.get_view_interval()
    if most < 3 * least:
        axis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
    elif most < 10 * least:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 3, 5, 7)))
    axis.set_major_formatter(SHORT_NUMBERS)


def legend_beside(figure: Figure, handles: dict[str, Any]) -> None:
    """Widens the figure by its legend, so that long names take nothing from the panels."""
    names = [label(textwrap.fill(terminal.printable(name), LABEL_WIDTH)) for name in handles]
    columns = -(-sum(1 + name.count("\n") for name in names) // LEGEND_ROWS)
    options: Any = {"loc": "outside right center", "fontsize": "small", "ncols": columns}
    legend = figure.legend(list(handles.values()), names, **options)
    figure.set_figwidth(figure.get_figwidth() + legend.get_window_extent().width / figure.dpi)


def is_signed(path: epath.Path) -> bool:
    """Whether `save_figure` wrote this file."""
    with path.open("rb") as file:
        return f"tEXtSoftware\0{SOFTWARE}".encode() in file.read(256)  # type: ignore[operator]


def save_figure(figure: Figure, path: str | os.PathLike) -> None:
    image = io.BytesIO()
    # By this name a later command knows that the file is ours to replace.
    figure.savefig(image, format="png", dpi=130, metadata={"Software": SOFTWARE})
    storage.write_atomically(storage.resolve(path), image.getvalue())
