"""Every back end against the reference, and against the clock, on the device that is present."""

import functools
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from pallas_kernels.core import comparison
from pallas_kernels.core.dispatch import Choice, Operation, target_chip
from pallas_kernels.taylor import api as taylor
from pallas_kernels.tools.isolation import one_line
from pallas_kernels.window import api as window

FEATURE_DIM, HEADS, WINDOW = 16, 16, 64
TIMED_CALLS = 5

Row = dict[str, Any]


class Kernel(NamedTuple):
    """One back end of `taylor`, `precise taylor`, `window` or `window with state`."""

    operation: str
    width: int
    backend: str
    dtype: str

    def row(self) -> Row:
        return {"operation": self.operation, "width": self.width, "backend": self.backend}

    def obstacle(self) -> str | None:
        """Why it cannot run on this device, if it cannot."""
        q, v = self._shapes(1, 1)
        args = (q, v) if self._is_taylor else (q, q, v, self._variant)
        if self.backend in self._operation.runnable(*args):
            return None
        return self._operation.obstacle(self.backend, *args) or "it is for other devices"

    def choice(self) -> Choice:
        """What `auto` takes for this operation."""
        q, v = self._shapes(1, 1)
        if self._is_taylor:
            return taylor.choose_taylor(q, v, precise=self._variant)
        return window.choose_window(q, q, v, plain=self._variant)

    def check(self) -> Row:
        """Its worst error in the self-check's problem, against the reference."""
        case = self._shapes(1, 1)[0].shape[-1], self.width, self.dtype, self._variant
        errors = self._operation.load("self_check").measure_errors(self.backend, "reference", *case)
        failure = comparison.describe_failure(errors, self.dtype)
        status = f"FAILED: {failure}" if failure else "ok"
        return {"error": comparison.worst(errors)[1], "status": status}

    def time(self) -> Row:
        """The median milliseconds of a call, forward and with gradients, after a first call."""
        batch, length = (1, 2048) if target_chip().family == "cpu" else (16, 16_384)
        q, v = (
            jax.random.normal(jax.random.key(0), x.shape, x.dtype)
            for x in self._shapes(batch, length)
        )

        def both_passes(*qkv: jax.Array) -> tuple:
            out, pullback = jax.vjp(self._attend, *qkv)
            return out, pullback(out)

        def milliseconds(function: Any) -> float:
            times = []
            for _ in range(1 + TIMED_CALLS):
                start = time.perf_counter()
                jax.block_until_ready(function(q, q, v))
                times.append(time.perf_counter() - start)
            return 1e3 * statistics.median(times[1:])

        return {
            "timed_shape": "x".join(map(str, v.shape)),
            "forward_ms": milliseconds(jax.jit(self._attend)),
            "gradient_ms": milliseconds(jax.jit(both_passes)),
        }

    def _attend(self, *qkv: jax.Array) -> jax.Array:
        if self._is_taylor:
            return taylor.taylor_attention(
                *qkv, implementation=self.backend, precise=self._variant
            )[0]
        attend = functools.partial(
            window.window_attention, window=WINDOW, implementation=self.backend
        )
        if self._variant:
            return attend(*qkv)[0]
        state = window.init_window_state(
            len(qkv[0]), HEADS, self.width, window=WINDOW, dtype=self.dtype
        )
        return attend(*qkv, state=state)[0]

    @property
    def _is_taylor(self) -> bool:
        return self.operation.endswith("taylor")

    @property
    def _operation(self) -> Operation:
        return taylor.TAYLOR if self._is_taylor else window.WINDOW

    @property
    def _variant(self) -> bool:
        """Taylor's `precise`, or the window's `plain`."""
        return self.operation in ("precise taylor", "window")

    def _shapes(self, batch: int, length: int) -> list[Any]:
        widths = FEATURE_DIM if self._is_taylor else self.width, self.width
        return [jax.ShapeDtypeStruct((batch, length, HEADS, n), self.dtype) for n in widths]


def list_kernels(widths: Sequence[int]) -> Iterator[Kernel]:
    """Each operation, head width and back end, in the type that the device trains in."""
    dtype = "float32" if target_chip().family == "cpu" else "bfloat16"
    operations = {
        "taylor": taylor.TAYLOR,
        "window": window.WINDOW,
        "window with state": window.WINDOW,
    }
    if dtype != "float32":
        operations["precise taylor"] = taylor.TAYLOR
    for width in widths:
        for label, operation in operations.items():
            yield from (Kernel(label, width, name, dtype) for name in ("xla", *operation.fused))


def check_kernels(widths: Sequence[int]) -> list[Row]:
    """A row for each of `list_kernels`, with whether `auto` takes it."""
    rows = []
    for kernel in list_kernels(widths):
        row = kernel.row() | {
            "auto": kernel.backend == kernel.choice().implementation,
            "error": None,
        }
        try:
            obstacle = kernel.obstacle()
            row |= {"status": f"unused: {obstacle}"} if obstacle else kernel.check()
        except Exception as error:  # Compilers' and drivers' errors share no base class.
            row["status"] = f"FAILED: {one_line(error)}"
        rows.append(row)
    return rows


def describe_devices() -> Row:
    devices = [{"id": d.id, "platform": d.platform, "kind": d.device_kind} for d in jax.devices()]
    return {"jax": jax.__version__, "devices": devices}
