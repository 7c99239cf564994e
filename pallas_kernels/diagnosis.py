"""Every back end against the reference, on the device that is present."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from pallas_kernels import comparison
from pallas_kernels.dispatch import Choice, Operation, target_chip
from pallas_kernels.taylor import api as taylor
from pallas_kernels.taylor import self_check as taylor_check
from pallas_kernels.window import api as window
from pallas_kernels.window import self_check as window_check

FEATURE_DIM = 16


def check_kernels(widths: Sequence[int]) -> list[dict[str, Any]]:
    """A row for each operation, head width and back end, in the type that the device trains in."""
    dtype = "float32" if target_chip().family == "cpu" else "bfloat16"
    rows: list[dict[str, Any]] = []
    for width in widths:
        q: Any = jax.ShapeDtypeStruct((1, 1, 2, FEATURE_DIM), dtype)
        v: Any = jax.ShapeDtypeStruct((1, 1, 2, width), dtype)
        case: tuple = (FEATURE_DIM, width, dtype)
        choice = taylor.choose_taylor(q, v)
        rows += _rows("taylor", taylor.TAYLOR, taylor_check.measure_error, (q, v), case, choice)
        for label, plain in ("window", True), ("window with state", False):
            case, args = (width, width, dtype, plain), (v, v, v, plain)
            choice = window.choose_window(v, v, v, plain=plain)
            rows += _rows(label, window.WINDOW, window_check.measure_error, args, case, choice)
    return rows


def _rows(
    label: str,
    operation: Operation,
    measure_error: Callable[..., float],
    args: tuple,
    case: tuple,
    choice: Choice,
) -> Iterator[dict[str, Any]]:
    _, width, dtype, *_ = case
    for name in ("xla", *operation.fused):
        error, obstacle = None, operation.obstacle(name, *args)
        if name in operation.runnable(*args):
            try:
                error = measure_error(name, "reference", *case)
                failure = comparison.describe_failure(error, dtype)
            except Exception as caught:  # Compilers' and drivers' errors share no base class.
                failure = " ".join(str(caught).split())[:200]
            status = f"FAILED: {failure}" if failure else "ok"
        else:
            status = f"unused: {obstacle or 'it is for other devices'}"
        chosen = name == choice.implementation
        row = {"operation": label, "width": width, "backend": name, "auto": chosen}
        yield row | {"error": error, "status": status}
