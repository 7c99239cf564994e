"""Keeps a second writer out of a folder, and never outlives a killed one."""

import contextlib
import fcntl
import sys
import threading
import time
import uuid
from collections.abc import Iterator

from etils import epath

from based_jax.system import storage, terminal
from pallas_kernels.errors import UserError

LOCK_FILE = ".lock"
HEARTBEAT_SECONDS = 10.0


def sole_writer(folder: epath.Path, *, wait: bool = False) -> contextlib.AbstractContextManager:
    """Raises if another process is writing there, or on a disk with `wait`, waits for it."""
    return _lease(folder) if storage.is_remote(folder) else _file_lock(folder, wait)


def _busy(folder: epath.Path) -> UserError:
    return UserError(f"another process is writing to {folder}; stop it, or use another folder")


@contextlib.contextmanager
def _file_lock(folder: epath.Path, wait: bool) -> Iterator[None]:
    with open(folder / LOCK_FILE, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise _busy(folder) from None
        except OSError as error:  # Some cluster file systems have no locks.
            terminal.warn(f"cannot lock {folder} ({error.strerror})")
        yield


@contextlib.contextmanager
def _lease(folder: epath.Path) -> Iterator[None]:
    """Object storage has no locks. The writer keeps changing an object; a dead one stops."""
    path = folder / LOCK_FILE
    if before := storage.read_fresh(path):
        print("Watching whether the folder still has a writer.", file=sys.stderr)
        time.sleep(3 * HEARTBEAT_SECONDS)
        if storage.read_fresh(path) not in (before, None):
            raise _busy(folder)
    claim = uuid.uuid4().bytes
    path.write_bytes(claim)
    time.sleep(HEARTBEAT_SECONDS / 5)  # Of two that start together, the later claim stands.
    if storage.read_fresh(path) != claim:
        raise _busy(folder)

    done = threading.Event()

    def beat() -> None:
        while not done.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(*storage.failures()):
                path.write_bytes(uuid.uuid4().bytes)

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    finally:
        done.set()
        heart.join()
        with contextlib.suppress(*storage.failures()):  # It lapses, and must hide no other error.
            path.unlink(missing_ok=True)
