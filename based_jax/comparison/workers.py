"""Gives each GPU, or each core of a CPU, a process that does one job after another.

These models are too small to share a step between devices. A process reads a job from each line
of its input, and answers on a line. When its input ends, it saves and stops.
"""

import concurrent.futures
import contextlib
import io
import json
import os
import queue
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from based_jax.comparison.jobs import Job
from based_jax.runs.rows import Row
from based_jax.system import preemption
from pallas_kernels.errors import UserError

# Each takes most of a gigabyte, and a container may show more cores than it may use.
MOST_CPU_WORKERS = 8


def results(jobs: Sequence[Job], count: int | None) -> Iterator[tuple[int, list[Row] | None]]:
    """Each job's index and rows, as it ends. What no other process can import is done here."""
    left = set(range(len(jobs)))
    if places := _places(count)[: len(jobs)]:
        for index, answer in _from_workers(jobs, places):
            if "error" in answer:
                raise UserError(answer["error"])
            if "rows" in answer:
                left.remove(index)
                yield index, answer["rows"]
    for index in sorted(left):
        if preemption.requested():
            return
        with contextlib.redirect_stderr(io.StringIO()):  # Every run has a progress bar.
            rows = jobs[index].run()
        yield index, rows


def _places(count: int | None) -> list[dict[str, str]]:
    """The variables that hold each process to its own device. A TPU's chips cannot be shared."""
    places: list[dict[str, str]] = []
    if jax.process_count() == 1 and jax.default_backend() == "gpu":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        devices = visible.split(",") if visible else map(str, range(jax.device_count()))
        places = [
            {"CUDA_VISIBLE_DEVICES": d, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"} for d in devices
        ]
    elif jax.process_count() == 1 and jax.default_backend() == "cpu":
        cores = (
            os.sched_getaffinity(0)
            if hasattr(os, "sched_getaffinity")
            else range(os.cpu_count() or 1)
        )
        alone = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
        places = [alone | {"BASED_WORKER_CORE": str(core)} for core in sorted(cores)]
        places = places[: MOST_CPU_WORKERS if count is None else count]
    if count is None:
        return places if len(places) > 1 else []
    return [places[index % len(places)] for index in range(count)] if places else []


def _from_workers(jobs: Sequence[Job], places: list[dict[str, str]]) -> Iterator[tuple[int, Any]]:
    idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()

    def do(job: Job) -> dict[str, Any]:
        worker = idle.get()
        try:
            return worker.ask(job)
        finally:
            idle.put(worker)

    with contextlib.ExitStack() as stack:
        pool = concurrent.futures.ThreadPoolExecutor(len(places))
        stack.callback(pool.shutdown, cancel_futures=True)
        for place in places:
            idle.put(stack.enter_context(_Worker(place)))
        waiting = {pool.submit(do, job): index for index, job in enumerate(jobs)}
        while waiting and not preemption.requested():
            done, _ = concurrent.futures.wait(waiting, 0.5, concurrent.futures.FIRST_COMPLETED)
            yield from ((waiting.pop(future), future.result()) for future in done)


class _Worker(contextlib.AbstractContextManager["_Worker"]):
    def __init__(self, place: dict[str, str]) -> None:
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process: Any = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.worker"],
            env=os.environ | place | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            start_new_session=True,  # So that Ctrl-C reaches it as a request to save.
        )

    def ask(self, job: Job) -> dict[str, Any]:
        print(json.dumps(job.fields()), file=self._process.stdin, flush=True)
        if line := self._process.stdout.readline():
            return json.loads(line)
        self._log.seek(0)
        raise RuntimeError(f"the process that trained {job.name} died:\n{self._log.read()[-3000:]}")

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        self._process.wait()
        self._log.close()
