"""Reads from a bucket mostly wait, so many are kept in flight; and they may fail."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from based_jax.system import storage

READS_IN_FLIGHT = 64
Item = TypeVar("Item")
Result = TypeVar("Result")

_pool = ThreadPoolExecutor(READS_IN_FLIGHT, "bucket-reader")


def read_each(read: Callable[[Item], Result], items: Iterable[Item], remote: bool) -> list[Result]:
    """In order. `read` must not call this in turn, or all the threads could wait on each other."""
    return list((_pool.map if remote else map)(read, items))


@contextlib.contextmanager
def naming_failures(path: object) -> Iterator[None]:
    """gcsfs retries what may pass, and then raises with no word of what it was reading."""
    try:
        yield
    except storage.failures() as error:
        if not storage.is_remote(str(path)):
            raise
        cause = "it is missing" if isinstance(error, FileNotFoundError) else repr(error)
        raise OSError(f"cannot read {path} ({cause}); check the bucket, and try again") from error
