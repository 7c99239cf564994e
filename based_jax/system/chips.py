"""Figures from accelerators' data sheets, for one JAX device."""

from typing import NamedTuple


class Sheet(NamedTuple):
    """Rates are dense and per second.

    Attributes:
        link_gigabytes: what a GPU sends to the others of its host, or a TPU both ways along one
            axis of its torus.
        gigahertz: given where the compiler's own count of cycles is known to be usable.
    """

    bfloat16_teraflops: float
    memory_bytes: float
    memory_gigabytes: float
    link_gigabytes: float | None = None
    gigahertz: float | None = None


_V5E = Sheet(197, 16 << 30, 819, 90, gigahertz=1.5)
_V5P = Sheet(459, 95 << 30, 2765, 180)
_V6E = Sheet(918, 32 << 30, 1640, 180)

# By the whole `device_kind`: one chip's name often begins another's.
_SHEETS = {
    "TPU v4": Sheet(275, 32 << 30, 1200, 90),
    "TPU v4 lite": Sheet(137, 8 << 30, 614),
    "TPU v5 lite": _V5E,
    "TPU v5e": _V5E,
    "TPU v5": _V5P,
    "TPU v5p": _V5P,
    "TPU v6 lite": _V6E,
    "TPU v6e": _V6E,
    "TPU7x": Sheet(1155, 96 << 30, 3700, 90),  # A chip is two devices.
    "Tesla T4": Sheet(65, 15 << 30, 320),  # Its float16 rate: it has no bfloat16 units.
    "NVIDIA L4": Sheet(121, 22 << 30, 300),
    "NVIDIA A100-SXM4-40GB": Sheet(312, 39 << 30, 1555, 300),
    "NVIDIA A100-SXM4-80GB": Sheet(312, 79 << 30, 2039, 300),
    "NVIDIA H100 80GB HBM3": Sheet(989, 79 << 30, 3352, 450),
    "NVIDIA H200": Sheet(989, 139 << 30, 4800, 450),
    "NVIDIA B200": Sheet(2250, 178 << 30, 7700, 900),
}


def data_sheet(device_kind: str) -> Sheet | None:
    return _SHEETS.get(device_kind)
