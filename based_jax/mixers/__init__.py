"""Sequence mixers, one to a file. Whatever is not in `__all__` is internal."""

from based_jax.mixers.attention import Attention, AttentionConfig, WindowAttention, WindowConfig
from based_jax.mixers.base import Mixer
from based_jax.mixers.gated_conv import GatedConv, GatedConvConfig
from based_jax.mixers.taylor import TaylorAttention, TaylorConfig

__all__ = [
    "Attention",
    "AttentionConfig",
    "GatedConv",
    "GatedConvConfig",
    "Mixer",
    "TaylorAttention",
    "TaylorConfig",
    "WindowAttention",
    "WindowConfig",
]
