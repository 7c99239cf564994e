"""The norms of the residual stream."""

from typing import Any

from based_jax.blocks.parts import LayerPart, LayerParts
from based_jax.nn.layers import LayerNorm, RMSNorm


class Norm(LayerPart):
    """Derive your own from it, for `model.norm=module:Class`.

    Give it `make_layers`, and a `__call__(x)` from [batch, time, width] to the same shape.
    """

    role = "norm"


class RootMeanSquare(Norm, RMSNorm, kind="rms"):
    def make_layers(self, config: Any, parts: LayerParts) -> None:
        RMSNorm.__init__(self, parts.width, parts.model.norm_epsilon)


class Centred(Norm, LayerNorm, kind="layer"):
    def make_layers(self, config: Any, parts: LayerParts) -> None:
        LayerNorm.__init__(self, parts.width, parts.model.norm_epsilon)
