"""Every back end against the reference, and against the clock, on the device that is present."""

import functools
import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from pallas_kernels.core import comparison
from pallas_kernels.core.dispatch import Choice, target_chip
from pallas_kernels.tools.isolation import one_line
from pallas_kernels.tools.subjects import SUBJECTS, Subject

TIMED_CALLS = 5

Row = dict[str, Any]


class Kernel(NamedTuple):
    """One back end of one of `SUBJECTS`."""

    operation: str
    width: int
    backend: str
    dtype: str

    def row(self) -> Row:
        return {"operation": self.operation, "width": self.width, "backend": self.backend}

    @property
    def subject(self) -> Subject:
        return SUBJECTS[self.operation](self.width, self.dtype)

    def obstacle(self) -> str | None:
        """Why it cannot run on this device, if it cannot."""
        operation, args, *_ = self.subject
        if self.backend in operation.runnable(*args):
            return None
        return operation.obstacle(self.backend, *args) or "it is for other devices"

    def choice(self) -> Choice:
        """What `auto` takes for this operation."""
        operation, args, case, *_ = self.subject
        return operation.choose("auto", False, args, case)

    def check(self) -> Row:
        """Its worst error in the self-check's problem, against the reference."""
        operation, _, case, *_ = self.subject
        errors = operation.load("self_check").measure_errors(self.backend, "reference", *case)
        failure = comparison.describe_failure(errors, self.dtype)
        status = f"FAILED: {failure}" if failure else "ok"
        return {"error": comparison.worst(errors)[1], "status": status}

    def time(self) -> Row:
        """The median milliseconds of a call, forward and with gradients, after a first call."""
        batch, length = (1, 2048) if target_chip().family == "cpu" else (16, 16_384)
        inputs = self.subject.inputs(batch, length)
        call = functools.partial(self.subject.call, implementation=self.backend)

        def both_passes(*inputs: jax.Array) -> tuple:
            out, pullback = jax.vjp(call, *inputs)
            return out, pullback(out)

        def milliseconds(function: Any) -> float:
            times = []
            for _ in range(1 + TIMED_CALLS):
                start = time.perf_counter()
                jax.block_until_ready(function(*inputs))
                times.append(time.perf_counter() - start)
            return 1e3 * statistics.median(times[1:])

        return {
            "timed_shape": "x".join(map(str, jax.eval_shape(call, *inputs).shape)),
            "forward_ms": milliseconds(jax.jit(call)),
            "gradient_ms": milliseconds(jax.jit(both_passes)),
        }


def list_kernels(widths: Sequence[int]) -> Iterator[Kernel]:
    """Each operation, head width and back end, in the type that the device trains in."""
    dtype = "float32" if target_chip().family == "cpu" else "bfloat16"
    labels = [label for label in SUBJECTS if (label, dtype) != ("precise taylor", "float32")]
    for width, label in itertools.product(widths, labels):
        fused = SUBJECTS[label](width, dtype).operation.fused
        yield from (Kernel(label, width, name, dtype) for name in ("xla", *fused))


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
