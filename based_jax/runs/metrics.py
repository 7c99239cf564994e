"""A run's metrics.jsonl, which has a row for each logged step."""

import contextlib
import json
import re
from typing import Any

from etils import epath

from pallas_kernels.errors import UserError

METRICS = "metrics.jsonl"
Row = dict[str, Any]
DIAGNOSTIC = re.compile(r"(blocks\.\d+|embedding|positions|final_norm|head)\.(.+)")
"""A key that `train.diagnostics_every` adds: a part of the model, and a figure of it."""


def read_rows(path: epath.Path) -> list[Row]:
    """The complete rows. A last line with no end may have been cut short by a kill."""
    try:
        *lines, last = path.read_bytes().split(b"\n")
    except FileNotFoundError:
        return []
    with contextlib.suppress(ValueError):
        lines += [last] if json.loads(last) else []
    try:
        rows = [json.loads(line) for line in lines if line.strip()]
        if not all(isinstance(row, dict) and isinstance(row.get("step"), int) for row in rows):
            raise ValueError("it has no step")
    except ValueError as error:
        raise UserError(f"{path} has a damaged row ({error}); fix or delete it") from None
    return rows
