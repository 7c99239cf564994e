"""Attention kernels: arrays in, arrays out. Whatever is not in `__all__` is internal."""

from typing import TYPE_CHECKING

from pallas_kernels import lazy

if TYPE_CHECKING:
    from pallas_kernels.linear.api import choose_linear, init_linear_state, linear_attention
    from pallas_kernels.taylor.api import choose_taylor, init_taylor_state, taylor_attention
    from pallas_kernels.window.api import choose_window, init_window_state, window_attention

__all__ = [
    "choose_linear",
    "choose_taylor",
    "choose_window",
    "init_linear_state",
    "init_taylor_state",
    "init_window_state",
    "linear_attention",
    "taylor_attention",
    "window_attention",
]

__getattr__, __dir__ = lazy.exports(
    __name__,
    {
        "linear.api": ["choose_linear", "init_linear_state", "linear_attention"],
        "taylor.api": ["choose_taylor", "init_taylor_state", "taylor_attention"],
        "window.api": ["choose_window", "init_window_state", "window_attention"],
    },
)
