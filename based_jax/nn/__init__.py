"""The parts that mixers and blocks are built from. Whatever is not in `__all__` is internal.

Each loads on first use, so that the table of axes can be read without Flax.
"""

from typing import TYPE_CHECKING

from pallas_kernels import lazy

if TYPE_CHECKING:
    from based_jax.nn.layers import Dense, LayerNorm, RMSNorm, merge_heads, parameter, split_heads
    from based_jax.nn.linear import linear_recurrence
    from based_jax.nn.parts import Parts
    from based_jax.nn.recurrence import positions, scan_tokens, token_mean
    from based_jax.nn.rotary import RotaryScaling, rotate
    from based_jax.nn.settings import Affects, setting
    from based_jax.nn.short_conv import ShortConv
    from based_jax.nn.softmax import attention, empty_cache
    from based_jax.nn.variables import Loss

__all__ = [
    "Affects",
    "Dense",
    "LayerNorm",
    "Loss",
    "Parts",
    "RMSNorm",
    "RotaryScaling",
    "ShortConv",
    "attention",
    "empty_cache",
    "linear_recurrence",
    "merge_heads",
    "parameter",
    "positions",
    "rotate",
    "scan_tokens",
    "setting",
    "split_heads",
    "token_mean",
]

__getattr__, __dir__ = lazy.exports(
    __name__,
    {
        "layers": ["Dense", "LayerNorm", "RMSNorm", "merge_heads", "parameter", "split_heads"],
        "linear": ["linear_recurrence"],
        "parts": ["Parts"],
        "recurrence": ["positions", "scan_tokens", "token_mean"],
        "rotary": ["RotaryScaling", "rotate"],
        "settings": ["Affects", "setting"],
        "short_conv": ["ShortConv"],
        "softmax": ["attention", "empty_cache"],
        "variables": ["Loss"],
    },
)
