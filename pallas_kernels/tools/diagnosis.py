"""Every back end against the reference, and against the clock, on the device that is present."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from pallas_kernels.core import comparison, timing
from pallas_kernels.core.candidates import Candidate, describe_call
from pallas_kernels.core.chips import target_chip
from pallas_kernels.core.dispatch import Choice
from pallas_kernels.core.trials import one_line
from pallas_kernels.tools.subjects import CHECKED, SUBJECTS, Size, Subject

TIMED = Size(16, 16_384, 16)
# Only XLA runs there, whose longest chunk is 256 tokens.
CHECKED_ON_CPU = Size(3, 300, 2)
TIMED_ON_CPU = Size(1, 2048, 16)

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
        size = CHECKED_ON_CPU if target_chip().family == "cpu" else CHECKED
        return SUBJECTS[self.operation](size, self.width, self.dtype)

    @property
    def urgent(self) -> bool:
        """It starts no device, so the process that only plans the checks may ask."""
        return SUBJECTS[self.operation](CHECKED, self.width, self.dtype).urgent

    def obstacle(self) -> str | None:
        """Why it cannot run on this device, if it cannot."""
        operation, cases, _ = self.subject
        if self.backend == "xla":
            return None
        return operation.obstacles(cases[0], target_chip()).get(
            self.backend, "it is for other devices"
        )

    def choice(self) -> Choice:
        """What `auto` takes for this operation, at the size that is checked."""
        operation, cases, _ = self.subject
        return operation.choose("auto", False, cases[0], gradients=False)

    def errors(self) -> comparison.Errors:
        """The self-check of each of its calls, for inference and for training."""
        operation, cases, _ = self.subject
        found: comparison.Errors = {}
        for case, gradients in itertools.product(cases, (False, True)):
            if gradients and case.decodes:
                continue
            errors = comparison.measure_errors(
                operation.load("self_check"),
                Candidate(self.backend),
                case,
                gradients,
                trusted="reference",
            )
            call = describe_call(operation.name, case, gradients)
            found |= {f"{part}, for {call}": error for part, error in errors.items()}
        return found

    def check(self) -> Row:
        """Its worst error against the reference."""
        errors = self.errors()
        failure = comparison.describe_failure(errors, self.dtype)
        status = f"FAILED: {failure}" if failure else "ok"
        return {"error": comparison.worst(errors)[1], "status": status}

    def time(self) -> Row:
        """The milliseconds of a call, forward and with gradients, as `auto` measures them."""
        size = TIMED_ON_CPU if target_chip().family == "cpu" else TIMED
        operation, cases, _ = SUBJECTS[self.operation](size, self.width, self.dtype)
        row: Row = {"timed_shape": "x".join(map(str, (*size, self.width)))}
        for name, gradients in ("forward_ms", False), ("gradient_ms", True):
            trial = operation.load("self_check"), Candidate(self.backend), cases[0], gradients
            row[name] = 1e3 * timing.measure_seconds(*trial)
        return row


def list_kernels(widths: Sequence[int]) -> Iterator[Kernel]:
    """Each operation, head width and back end, in the type that the device trains in."""
    dtype = "float32" if target_chip().family == "cpu" else "bfloat16"
    for width, label in itertools.product(widths, SUBJECTS):
        fused = SUBJECTS[label](CHECKED, width, dtype).operation.fused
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
