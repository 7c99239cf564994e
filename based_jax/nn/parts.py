"""Makes a mixer's layers, with its width, type, logical axes and random numbers filled in."""

import dataclasses
from typing import Any

from flax import nnx
from jax.typing import DTypeLike

from based_jax.nn import kinds
from based_jax.nn.layers import Dense
from based_jax.nn.short_conv import ShortConv


@dataclasses.dataclass(frozen=True)
class Parts:
    """What `Mixer.make_layers` is given. Its methods' other keyword arguments go to `Dense`.

    Attributes:
        width: the width of the mixer's input and output.
        dtype: the type to compute in.
        output_std: the deviation at which the last projection starts.
        rngs: draws the weights, in the order in which they are made.
    """

    width: int
    dtype: DTypeLike
    output_std: float
    rngs: nnx.Rngs

    def project(self, outputs: int, axis: str | None = "heads", **options: Any) -> Dense:
        """From the mixer's input. A mesh may split the outputs as `heads` or as `hidden`."""
        return self.dense(self.width, outputs, ("embed", axis), **options)

    def output(self, inputs: int, axis: str | None = "heads", **options: Any) -> Dense:
        """The last projection, which starts small, to the mixer's output."""
        options.setdefault("std", self.output_std)
        return self.dense(inputs, self.width, (axis, "embed"), **options)

    def dense(self, inputs: int, outputs: int, axes: tuple = (None, None), **options: Any) -> Dense:
        """Any other projection, with the logical axes of its inputs and its outputs."""
        options.setdefault("dtype", self.dtype)
        return Dense(inputs, outputs, axes, rngs=self.rngs, **options)

    def conv(self, channels: int, taps: int, *, bias: bool = False) -> ShortConv:
        """A causal filter over `taps` tokens, for each channel alone."""
        return ShortConv(channels, taps, bias=bias, dtype=self.dtype, rngs=self.rngs)

    def mixer(self, config: Any) -> Any:
        """Another mixer, from its config."""
        make = kinds.class_for(config, "mixer")
        return make(
            self.width, config, dtype=self.dtype, output_std=self.output_std, rngs=self.rngs
        )
