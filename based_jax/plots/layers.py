"""A run's diagnostics: a panel for each figure, with a line for each layer."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes

from based_jax.plots import style
from based_jax.runs.metrics import DIAGNOSTIC, Row

SIZES = "activation", "gradient", "update", "state", "weight"
_OUTSIDE_BLOCKS = {"embedding": ":", "positions": (0, (1, 3)), "final_norm": "-.", "head": "--"}


def figures(rows: Iterable[Row]) -> list[str]:
    """The names of those in the rows: our sizes first, and then what layers sow."""
    found = {match[2] for row in rows for key in row if (match := DIAGNOSTIC.fullmatch(key))}
    return [name for name in SIZES if name in found] + sorted(found - set(SIZES))


def draw(axes: Axes, rows: Sequence[Row], x: str, figure: str, depth: int) -> dict[str, list]:
    """Layers run from dark to light. It returns each line's points."""
    lines = collections.defaultdict(list)
    for row in rows:
        for key, value in row.items():
            match = DIAGNOSTIC.fullmatch(key)
            if match and match[2] == figure and None not in (value, row.get(x)):
                lines[match[1]].append((row[x], value))
    for part in sorted(lines, key=_place):
        index, name = _place(part)
        if name in _OUTSIDE_BLOCKS:
            look: dict[str, Any] = {"color": "0.45", "linestyle": _OUTSIDE_BLOCKS[name]}
        else:
            look = {"color": matplotlib.colormaps["viridis"](0.9 * index / max(depth - 1, 1))}
        marker = "o" if len(lines[part]) == 1 else None
        axes.plot(*zip(*lines[part], strict=True), label=style.label(name), marker=marker, **look)
    return lines


def depth_of(rows: Iterable[Row]) -> int:
    parts = (DIAGNOSTIC.fullmatch(key) for row in rows for key in row)
    return 1 + max((_place(match[1])[0] for match in parts if match), default=0)


def _place(part: str) -> tuple[int, str]:
    """Its layer's index, or -1 outside the layers, and its label."""
    index = part.removeprefix("blocks.")
    return (int(index), f"layer {index}") if index.isdecimal() else (-1, part)
