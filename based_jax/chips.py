"""Figures from accelerators' data sheets, for one JAX device."""

from typing import NamedTuple


class Sheet(NamedTuple):
    bfloat16_teraflops: float
    memory_bytes: float


# Matched against the start of `device_kind`, in this order. The H100 is the SXM card, and dense.
_SHEETS = {
    "TPU v4": Sheet(275, 32 << 30),
    "TPU v5 lite": Sheet(197, 16 << 30),
    "TPU v5": Sheet(459, 95 << 30),
    "TPU v6 lite": Sheet(918, 32 << 30),
    "NVIDIA A100-SXM4-80GB": Sheet(312, 79 << 30),
    "NVIDIA A100-SXM4-40GB": Sheet(312, 39 << 30),
    "NVIDIA H100 80GB HBM3": Sheet(989, 79 << 30),
    "NVIDIA H200": Sheet(989, 139 << 30),
}


def data_sheet(device_kind: str) -> Sheet | None:
    return next((sheet for kind, sheet in _SHEETS.items() if device_kind.startswith(kind)), None)
