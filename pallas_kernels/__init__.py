"""Attention kernels: arrays in, arrays out. Whatever is not in `__all__` is internal."""

from pallas_kernels.taylor.api import choose_taylor, init_taylor_state, taylor_attention

__all__ = ["choose_taylor", "init_taylor_state", "taylor_attention"]
