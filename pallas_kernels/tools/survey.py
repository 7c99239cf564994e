"""Checks and times the kernels within a time limit, each safe from the others' crashes."""

import contextlib
import functools
import platform
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from pallas_kernels.core.verdicts import describe_software
from pallas_kernels.tools.diagnosis import Kernel, Row, describe_devices, list_kernels
from pallas_kernels.tools.isolation import JobLost, Worker

# Starting JAX on an accelerator is not counted in the time limit.
START_SECONDS = 120
NOT_REACHED = "not reached in time"


def survey(widths: Sequence[int], seconds: float, workers: int = 1) -> Iterator[Row]:
    """Yields the whole report again after each job, so that a caller can store it as it grows.

    Checking is mostly compiling, so several `workers` may share a GPU for it. Timing takes one.
    """
    with contextlib.ExitStack() as stack:
        idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for _ in range(workers):
            worker = stack.enter_context(contextlib.closing(Worker()))
            idle.put(worker)
        try:
            machine, kernels = worker.run(functools.partial(_look_around, widths), START_SECONDS)
        except JobLost as lost:
            yield {"problem": f"JAX did not start: {lost}", "ok": False}
            return
        rows: dict[Kernel, Row] = {
            kernel: kernel.row() | {"error": None, "status": NOT_REACHED} for kernel in kernels
        }
        deadline = time.monotonic() + seconds

        def report(complete: bool) -> Row:
            statuses = [row["status"] for row in rows.values()]
            ok = "ok" in statuses and not any(status.startswith("FAILED") for status in statuses)
            return machine | {"kernels": list(rows.values()), "complete": complete, "ok": ok}

        def attempt(job: Callable[[], Row]) -> Row | None:
            """None if the time ran out."""
            left = deadline - time.monotonic()
            if left <= 0:
                return None
            worker = idle.get()
            try:
                # A kernel that hangs a lone worker may use up only half of the time.
                return worker.run(job, min(left, seconds / 2) if workers == 1 else left)
            except JobLost as lost:
                return None if time.monotonic() >= deadline else {"status": f"FAILED: {lost}"}
            finally:
                idle.put(worker)

        yield report(complete=False)
        complete = True
        for action, group in _phases(kernels, widths[0]):
            pool = ThreadPoolExecutor(workers if action == "check" else 1)
            stack.callback(pool.shutdown, wait=False, cancel_futures=True)
            sound = [kernel for kernel in group if not rows[kernel]["status"].startswith("FAILED")]
            jobs = {pool.submit(attempt, getattr(kernel, action)): kernel for kernel in sound}
            for job in as_completed(jobs):
                findings = job.result()
                complete &= findings is not None
                rows[jobs[job]] = rows[jobs[job]] | (findings or {})
                yield report(complete=False)
        yield report(complete)


def _phases(kernels: list[Kernel], width: int) -> list[tuple[str, list[Kernel]]]:
    """Each kernel's check at `width`, then its time, then the checks at other widths.

    What BASED would run comes first, then the other fused kernels, and XLA last.
    """
    first = [kernel for kernel in kernels if kernel.width == width]
    first.sort(key=lambda kernel: (kernel.backend == "xla", not kernel.urgent))
    others = [kernel for kernel in kernels if kernel.width != width]
    return [("check", first), ("time", first), ("check", others)]


def _look_around(widths: Sequence[int]) -> tuple[Row, list[Kernel]]:
    """What a reader needs to know of the machine, and the kernels that run on it."""
    kernels = {kernel: kernel.obstacle() for kernel in list_kernels(widths)}
    machine = (
        describe_devices()
        | describe_software()
        | {
            "python": platform.python_version(),
            "dtype": next(iter(kernels)).dtype,
            "unused": [kernel.row() | {"reason": why} for kernel, why in kernels.items() if why],
        }
    )
    return machine, [kernel for kernel, why in kernels.items() if why is None]
