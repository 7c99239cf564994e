"""A result as text to read."""

from typing import Any


def readable(result: dict[str, Any]) -> str:
    if "text" in result:
        return result["text"]
    width = max(map(len, result)) + 2
    return "\n".join(
        f"\n{key}\n{_table(value)}\n" if _is_table(value) else f"{key:{width}}{_cell(value)}"
        for key, value in result.items()
    ).replace("\n\n\n", "\n\n")


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _table(rows: list[dict[str, Any]]) -> str:
    keys = list(dict.fromkeys(key for row in rows for key in row))
    cells = [keys, *([_cell(row.get(key)) for key in keys] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.5g}"
    if isinstance(value, list):
        return ", ".join(map(_cell, value))
    return "-" if value is None else f"{value:,}" if type(value) is int else str(value)
