"""Refuses what cannot fit before it is allocated, which on a CPU would get the process killed."""

import os
from typing import Any

import jax

from pallas_kernels.errors import UserError


def tree_bytes(tree: Any) -> int:
    """Of arrays, or of their shapes and types."""
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def check_fits(bytes_per_device: float, what: str, mend: str) -> None:
    """Raises if `what` alone needs more memory than a device has."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    limit = limit or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if bytes_per_device > limit:
        raise UserError(
            f"{what} would take {bytes_per_device / 2**30:,.1f} GiB, "
            f"and a device has {limit / 2**30:,.1f}; {mend}"
        )
