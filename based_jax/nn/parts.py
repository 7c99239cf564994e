"""Makes a mixer's layers, with its width, type, logical axes and random numbers filled in."""

import dataclasses
from typing import Any

from flax import nnx
from jax.typing import DTypeLike

from based_jax.nn.layers import Dense
from based_jax.nn.short_conv import ShortConv


@dataclasses.dataclass(frozen=True)
class Parts:
    """What `Mixer.make_layers` is given. Other keyword arguments go to `Dense`."""

    width: int
    dtype: DTypeLike
    output_std: float
    rngs: nnx.Rngs

    def project(self, outputs: int, axis: str | None = "heads", **options: Any) -> Dense:
        """From the mixer's input. A mesh may split the outputs as `heads` or as `hidden`."""
        return self.dense(self.width, outputs, ("embed", axis), **options)

    def output(self, inputs: int, axis: str | None = "heads", **options: Any) -> Dense:
        """The last projection, which starts small, to the mixer's output."""
        return self.dense(inputs, self.width, (axis, "embed"), std=self.output_std, **options)

    def dense(self, inputs: int, outputs: int, axes: tuple, **options: Any) -> Dense:
        options.setdefault("dtype", self.dtype)
        return Dense(inputs, outputs, axes, rngs=self.rngs, **options)

    def conv(self, channels: int, taps: int, *, bias: bool = False) -> ShortConv:
        return ShortConv(channels, taps, bias=bias, dtype=self.dtype, rngs=self.rngs)
