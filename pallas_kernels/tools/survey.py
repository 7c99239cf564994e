"""Checks and times the kernels within a time limit, each safe from the others' crashes."""

import contextlib
import functools
import importlib.metadata
import platform
import re
import time
from collections.abc import Callable, Iterator, Sequence

import jax

from pallas_kernels.tools.diagnosis import Kernel, Row, describe_devices, list_kernels
from pallas_kernels.tools.isolation import JobLost, Worker

# Starting JAX on an accelerator is not counted in the time limit.
START_SECONDS = 120
NOT_REACHED = "not reached in time"


def survey(widths: Sequence[int], seconds: float) -> Iterator[Row]:
    """Yields the whole report again after each job, so that a caller can store it as it grows."""
    with contextlib.closing(Worker()) as worker:
        try:
            machine, kernels = worker.run(functools.partial(_look_around, widths), START_SECONDS)
        except JobLost as lost:
            yield {"problem": f"JAX did not start: {lost}", "ok": False}
            return
        rows: dict[Kernel, Row] = {
            kernel: kernel.row() | {"error": None, "status": NOT_REACHED} for kernel in kernels
        }

        def report() -> Row:
            statuses = [row["status"] for row in rows.values()]
            ok = "ok" in statuses and not any(status.startswith("FAILED") for status in statuses)
            return machine | {"kernels": list(rows.values()), "complete": complete, "ok": ok}

        deadline, complete = time.monotonic() + seconds, False
        yield report()
        for kernel, job in _jobs(kernels, widths[0]):
            left = deadline - time.monotonic()
            if left <= 0:
                return
            if rows[kernel]["status"].startswith("FAILED"):
                continue
            try:
                # A kernel that hangs may use up only half of the time.
                rows[kernel] |= worker.run(job, min(left, seconds / 2))
            except JobLost as lost:
                if time.monotonic() >= deadline:
                    return
                rows[kernel]["status"] = f"FAILED: {lost}"
            yield report()
        complete = True
        yield report()


def _jobs(kernels: list[Kernel], width: int) -> Iterator[tuple[Kernel, Callable[[], Row]]]:
    """At `width`, what BASED would run, the other fused kernels, and XLA; then other widths."""
    first = [kernel for kernel in kernels if kernel.width == width]
    fused = [kernel for kernel in first if kernel.backend != "xla"]
    best: dict[str, Kernel] = {}
    for kernel in fused:
        if kernel.subject.urgent:
            best.setdefault(kernel.operation, kernel)
    others = [kernel for kernel in fused if kernel not in best.values()]
    for group in best.values(), others, [kernel for kernel in first if kernel not in fused]:
        yield from ((kernel, kernel.check) for kernel in group)
        yield from ((kernel, kernel.time) for kernel in group)
    yield from ((kernel, kernel.check) for kernel in kernels if kernel not in first)


def _look_around(widths: Sequence[int]) -> tuple[Row, list[Kernel]]:
    """What a reader needs to know of the machine, and the kernels that run on it."""
    wanted = re.compile("based.jax|jax|libtpu|triton|nvidia.(cudnn|cuda.nvcc)")
    packages = {
        f"{d.name} {d.version}"
        for d in importlib.metadata.distributions()
        if wanted.match(d.name or "")
    }
    kernels = {kernel: kernel.obstacle() for kernel in list_kernels(widths)}
    machine = describe_devices() | {
        "runtime": " ".join(jax.devices()[0].client.platform_version.split()),
        "python": platform.python_version(),
        "packages": sorted(packages),
        "dtype": next(iter(kernels)).dtype,
        "unused": [kernel.row() | {"reason": why} for kernel, why in kernels.items() if why],
    }
    return machine, [kernel for kernel, why in kernels.items() if why is None]
