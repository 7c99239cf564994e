"""Canon layers (Allen-Zhu, 2025): each token is added to a short filter over those before it."""

import dataclasses

import jax
from flax import nnx

from based_jax.blocks.base import Block
from based_jax.blocks.call import Call
from based_jax.blocks.mlps import SwiGLU
from based_jax.blocks.parts import LayerParts
from based_jax.nn import checks
from pallas_kernels.errors import UserError


@dataclasses.dataclass(frozen=True, kw_only=True)
class CanonConfig:
    """A block with Canon layers. Canon-B, on q, k and v, is the mixer `canon_attention`.

    Attributes:
        before_mixer: Canon-A, on the mixer's input.
        before_mlp: Canon-C, on the MLP's input.
        inside_mlp: Canon-D, on a SwiGLU's hidden channels before their activation.
        taps: the span of each filter.
    """

    before_mixer: bool = True
    before_mlp: bool = True
    inside_mlp: bool = True
    taps: int = 4

    def __post_init__(self) -> None:
        checks.at_least(1, self, "taps")


class Canon(Block, kind="canon", config=CanonConfig):
    """`Block`, with x + conv(x) in place of x at each of the chosen places."""

    def make_layers(self, config: CanonConfig, parts: LayerParts) -> None:
        super().make_layers(config, parts)
        sizes = {}
        if config.before_mixer and self.mixer_norm is not None:
            sizes["mixer"] = parts.width
        if config.before_mlp and self.mlp_norm is not None:
            sizes["mlp"] = parts.width
        if config.inside_mlp and self.mlp_norm is not None:
            if type(self.mlp) is not SwiGLU:
                raise UserError("Canon-D lies inside a SwiGLU; set the block's inside_mlp=false")
            sizes |= {"value": parts.mlp_width, "gate": parts.mlp_width}
        self.convs = nnx.Dict({place: parts.conv(n, config.taps) for place, n in sizes.items()})

    def empty_memory(self, batch_size: int, max_length: int | None) -> dict[str, jax.Array]:
        return {place: conv.empty_history(batch_size) for place, conv in self.convs.items()}

    def forward(self, h: jax.Array, call: Call) -> jax.Array:
        def canon(place: str, x: jax.Array) -> jax.Array:
            if place not in self.convs:
                return x
            conv = self.convs[place]
            y, history = conv.over(x.astype(conv.dtype), call.memory[place], call.documents)
            call.memory = call.memory | {place: history}
            return x + y

        if self.mixer_norm is not None:
            h = call.add(h, call.mix(self.mixer, canon("mixer", self.mixer_norm(h))))
        if self.mlp_norm is None:
            return h
        x = canon("mlp", self.mlp_norm(h))
        if "value" not in self.convs:
            return call.add(h, self.mlp(x, call))
        value, gate = canon("value", self.mlp.value(x)), canon("gate", self.mlp.gate(x))
        return call.add(h, self.mlp.contract(value, gate))
