"""The short gated convolution, the paper's BaseConv: precise local mixing at little state."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from based_jax import checks
from based_jax.layers import INIT_STD, Dense, silu_gated
from based_jax.mixers.base import Mixer
from based_jax.mixers.parts.short_conv import ConvState, ShortConv


@dataclasses.dataclass(frozen=True)
class GatedConvConfig:
    """The short gated convolution.

    Attributes:
        expansion: the number of channels, as a multiple of the width.
        taps: the number of tokens that the filter spans.
    """

    expansion: int = 2
    taps: int = 3

    def __post_init__(self) -> None:
        checks.at_least(1, self, "expansion", "taps")


class GatedConv(Mixer, kind="conv", config=GatedConvConfig):
    """y = out(SiLU(conv(value(x))) ⊙ gate(x))."""

    sequence_parallel = True

    def __init__(
        self,
        width: int,
        config: GatedConvConfig,
        *,
        dtype: DTypeLike = jnp.float32,
        output_std: float = INIT_STD,
        rngs: nnx.Rngs,
    ) -> None:
        channels = config.expansion * width
        dense = functools.partial(Dense, bias=True, dtype=dtype, rngs=rngs)
        self.value = dense(width, channels, ("embed", "hidden"))
        self.gate = dense(width, channels, ("embed", "hidden"))
        self.conv = ShortConv(channels, config.taps, dtype=dtype, rngs=rngs)
        self.out = dense(channels, width, ("hidden", "embed"), std=output_std)

    def init_state(self, batch_size: int, max_length: int | None = None) -> ConvState:
        return self.conv.init_state(batch_size)

    def __call__(
        self, x: jax.Array, state: ConvState | None = None, *, segment_ids: jax.Array | None = None
    ) -> tuple[jax.Array, ConvState | None]:
        u, state = self.conv(self.value(x), state, segment_ids)
        return self.out(silu_gated(self.gate(x), u)), state
