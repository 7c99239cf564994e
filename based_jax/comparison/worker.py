"""The other end of `workers.py`. It takes its core before JAX starts any thread."""

import json
import os
import queue
import signal
import sys
import threading
from typing import Any


def serve() -> None:
    if (core := os.environ.get("BASED_WORKER_CORE")) and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {int(core)})
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A user's layer may print.

    from based_jax.system import runtime, storage

    runtime.configure()
    lines: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            lines.put(line)
        lines.put("")
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=listen, daemon=True).start()
    while line := lines.get():
        print(json.dumps(storage.finite(_answer(json.loads(line)))), file=answers, flush=True)


def _answer(fields: dict[str, Any]) -> dict[str, Any]:
    from based_jax.comparison.jobs import Job
    from based_jax.system import storage
    from pallas_kernels.errors import UserError

    try:
        job = Job.of(fields)
    except UserError:  # A notebook holds its layer.
        return {}
    try:
        return {"rows": job.run()}
    except (UserError, *storage.failures()) as error:  # type: ignore[misc]
        return {"error": str(error)}


if __name__ == "__main__":
    serve()
