"""What trials have found, kept on disk for one kind of device, its software and our source."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import jax

from pallas_kernels.errors import EXPECTING_A_KILL, DeviceLost, warn_once

HEARTBEAT_SECONDS = 2.0
# A compiler can hold Python's lock, and so the heartbeat, for many of those.
SILENT_SECONDS = 30.0
COMPILERS = re.compile("based.jax|jax|libtpu|triton|nvidia.(cudnn|cuda.nvcc)")


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a trial that then came to its end, and so had not hung."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "based-jax"


def describe_software() -> dict[str, Any]:
    """The driver or runtime, and the packages that compile kernels."""
    installed = importlib.metadata.distributions()
    packages = {f"{d.name} {d.version}" for d in installed if COMPILERS.match(d.name or "")}
    runtime = jax.local_devices()[0].client.platform_version
    return {"runtime": " ".join(runtime.split()), "packages": sorted(packages)}


def read(question: str) -> dict[str, Any] | None:
    """None if there is no verdict, or none that can be read."""
    try:
        return json.loads(path_of(question).read_bytes())["verdict"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def write(question: str, verdict: dict[str, Any]) -> None:
    with _unless_unwritable():
        partial = _new_file()
        partial.write_text(json.dumps({"question": question, "verdict": verdict}))
        partial.replace(path_of(question))


@contextlib.contextmanager
def on_trial(backend: str) -> Iterator[None]:
    """Leaves a mark behind if the process dies within this, or loses its device.

    The mark is locked while the trial runs, so that other processes do not take it for a crash.
    """
    if EXPECTING_A_KILL.is_set():
        yield
        return
    with contextlib.ExitStack() as stack:
        mark = None
        with _unless_unwritable():
            partial = _new_file()
            file = stack.enter_context(partial.open("w"))
            with contextlib.suppress(OSError):  # Some cluster file systems have no locks.
                _lock(file, shared=False)
            name = f"{backend}.{_host()}.{partial.stem}.unfinished"
            mark = partial.rename(partial.with_name(name))
            ended = threading.Event()
            stack.callback(ended.set)
            threading.Thread(target=_beat, args=(mark, ended), daemon=True).start()
        try:
            yield
        except (DeviceLost, KeyboardInterrupt) as error:
            if not isinstance(error, Interrupted):
                mark = None
            raise
        finally:
            if mark is not None:
                mark.unlink(missing_ok=True)


def unfinished_trial(backend: str) -> Path | None:
    """The mark of a trial that hung or crashed, if the back end has one."""
    marks = _folder().glob(f"{backend}.*.unfinished")
    # Its owner removes a mark before unlocking it.
    return next((mark for mark in marks if not _may_be_running(mark) and mark.exists()), None)


def _beat(mark: Path, ended: threading.Event) -> None:
    """Renews the mark's time of access. Its time of change remains the trial's start."""
    with contextlib.suppress(OSError):
        while not ended.wait(HEARTBEAT_SECONDS):
            os.utime(mark, (time.time(), mark.stat().st_mtime))


def _may_be_running(mark: Path) -> bool:
    """A lock may not reach other hosts, or be had at all. The heartbeat then tells."""
    beating = False
    try:
        with mark.open() as file:
            beating = time.time() - os.fstat(file.fileno()).st_atime < SILENT_SECONDS
            _lock(file, shared=True)
    except OSError as error:
        return isinstance(error, BlockingIOError) or beating
    return beating and _host() not in mark.name


def _lock(file: IO[str], *, shared: bool) -> None:
    import fcntl  # Windows lacks it, and runs no trials, but does import this module.

    fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


def _host() -> str:
    return _digest(socket.gethostname().encode())


def path_of(question: str) -> Path:
    return _folder() / f"{_digest(question.encode())}.json"


def _new_file() -> Path:
    _folder().mkdir(parents=True, exist_ok=True)
    return _folder() / f"{uuid.uuid4().hex}.partial"


def _folder() -> Path:
    return cache_folder() / "kernels" / _setting()


@functools.cache
def _setting() -> str:
    kind = jax.local_devices()[0].device_kind
    digest = _digest(json.dumps(describe_software()).encode(), source_digest().encode())
    return re.sub(r"\W+", "-", f"{kind} {digest}")


@functools.cache
def source_digest(*others: Path) -> str:
    """Of this package's code and that in `others`, to name what any edit makes stale."""
    folders = Path(__file__).parents[1], *others
    return _digest(*(file.read_bytes() for one in folders for file in sorted(one.rglob("*.py"))))


def _digest(*contents: bytes) -> str:
    return hashlib.sha256(b"\0".join(contents)).hexdigest()[:16]


@contextlib.contextmanager
def _unless_unwritable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        warn_once(
            f"cannot keep verdicts on kernels in {cache_folder()} ({error.strerror}), so each "
            "start tries them again; set XDG_CACHE_HOME to a folder that can be written"
        )
