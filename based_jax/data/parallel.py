"""Keeps many reads from a bucket in flight, since each mostly waits."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

READS_IN_FLIGHT = 64
Item = TypeVar("Item")
Result = TypeVar("Result")

_pool = ThreadPoolExecutor(READS_IN_FLIGHT, "bucket-reader")


def read_each(read: Callable[[Item], Result], items: Iterable[Item], remote: bool) -> list[Result]:
    """In order. `read` must not call this in turn, or all the threads could wait on each other."""
    return list((_pool.map if remote else map)(read, items))
