"""Process-wide settings that commands and training make. Importing the library makes none."""

import ctypes
import logging
import os
import platform
import sys
from typing import Any

import jax
from absl import logging as absl_logging

from based_jax.system.cluster import accelerator_plugins
from pallas_kernels.core.verdicts import cache_folder

# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8
MOST_CORES_FOR_ONE_ARENA = 16


def configure() -> None:
    _cache_compilations()
    keep_freed_memory()
    # Each of Orbax's threads logs the traceback of a failure that we report in a line.
    absl_logging.get_absl_logger().addFilter(_has_no_traceback)
    sys.unraisablehook = _report_unraisable


def _has_no_traceback(record: logging.LogRecord) -> bool:
    return not record.exc_info


def _report_unraisable(event: Any) -> None:
    """So does each read that outlives such a failure, when it ends or is collected."""
    error = event.exc_value
    collected = isinstance(getattr(error, "__cause__", None), GeneratorExit)
    if not collected and str(error) != "Event loop is closed":
        sys.__unraisablehook__(event)


def _cache_compilations() -> None:
    """JAX_COMPILATION_CACHE_DIR moves the cache; JAX_ENABLE_COMPILATION_CACHE=0 turns it off."""
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "xla"))


def keep_freed_memory() -> None:
    """On a CPU, XLA allocates its scratch afresh for each call, and glibc would unmap it after.

    Every step would then fault in each page again, which can take a third of its time. Keeping
    them takes a single arena, whose lock an accelerator's host or many cores would queue for. A
    thread keeps its arena, so this must come before JAX starts its own.
    """
    if platform.libc_ver()[0] != "glibc" or accelerator_plugins():
        return
    if len(os.sched_getaffinity(0)) <= MOST_CORES_FOR_ONE_ARENA:
        mallopt = ctypes.CDLL(None).mallopt
        for option, value in (M_ARENA_MAX, 1), (M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, 2**31 - 1):
            mallopt(option, value)
