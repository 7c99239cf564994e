"""The small BaseConv of the paper's synthetic experiments."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from based_jax import checks
from based_jax.layers import INIT_STD, Dense
from based_jax.mixers.base import Mixer
from based_jax.mixers.parts.short_conv import ConvState, ShortConv


@dataclasses.dataclass(frozen=True)
class SmallConvConfig:
    """The small BaseConv.

    Attributes:
        taps: the number of tokens that the filter spans.
    """

    taps: int = 3

    def __post_init__(self) -> None:
        checks.at_least(1, self, "taps")


class SmallConv(Mixer, kind="small_conv", config=SmallConvConfig):
    """y = conv(x) ⊙ gate(x) + x, with no activation and no output projection."""

    sequence_parallel = True

    def __init__(
        self,
        width: int,
        config: SmallConvConfig,
        *,
        dtype: DTypeLike = jnp.float32,
        output_std: float = INIT_STD,
        rngs: nnx.Rngs,
    ) -> None:
        self.conv = ShortConv(width, config.taps, bias=True, dtype=dtype, rngs=rngs)
        self.gate = Dense(width, width, ("embed", "hidden"), bias=True, dtype=dtype, rngs=rngs)

    def init_state(self, batch_size: int, max_length: int | None = None) -> ConvState:
        return self.conv.init_state(batch_size)

    def __call__(
        self, x: jax.Array, state: Any = None, *, segment_ids: jax.Array | None = None
    ) -> tuple[jax.Array, ConvState | None]:
        x = x.astype(self.gate.dtype)
        mixed, state = self.conv(x, state, segment_ids)
        return mixed * self.gate(x) + x, state

    def paper_state_entries(self, length: int) -> int:
        return self.conv.kernel.size
