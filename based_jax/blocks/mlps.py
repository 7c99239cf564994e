"""The part of a layer that works on each token alone."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from based_jax.blocks.call import Call
from based_jax.blocks.parts import LayerPart, LayerParts
from based_jax.nn import checks
from based_jax.nn.layers import scaled, silu_gated


class MLP(LayerPart):
    """Derive your own from it, with `make_layers` and `__call__`, for `model.mlp=module:Class`."""

    role = "MLP"

    def __call__(self, x: jax.Array, call: Call) -> jax.Array:
        """From [batch, time, width] to the same shape. `call` is that of its block."""
        raise NotImplementedError

    def extra_flops(self) -> float:
        """Forward FLOPs per token, beyond those of its projections."""
        return 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class SwiGLUConfig:
    """out(value(x) ⊙ SiLU(gate(x))).

    Attributes:
        gate_scale: multiplies the gate, before its SiLU.
        output_scale: multiplies the output.
    """

    gate_scale: float = 1.0
    output_scale: float = 1.0

    def __post_init__(self) -> None:
        checks.at_least(0, self, "gate_scale", "output_scale")


class SwiGLU(MLP, kind="swiglu", config=SwiGLUConfig):
    def make_layers(self, config: SwiGLUConfig, parts: LayerParts) -> None:
        self.config, bias = config, parts.model.mlp_bias
        self.value = parts.project(parts.mlp_width, "hidden", bias=bias)
        self.gate = parts.project(parts.mlp_width, "hidden", bias=bias)
        self.out = parts.output(parts.mlp_width, "hidden", bias=bias)

    def __call__(self, x: jax.Array, call: Call) -> jax.Array:
        return self.contract(self.value(x), self.gate(x))

    def contract(self, value: jax.Array, gate: jax.Array) -> jax.Array:
        y = self.out(silu_gated(value, scaled(gate, self.config.gate_scale)))
        return scaled(y, self.config.output_scale)


class SquaredReLU(MLP, kind="relu2"):
    """out(max(value(x), 0)²)."""

    def make_layers(self, config: Any, parts: LayerParts) -> None:
        self.value = parts.project(parts.mlp_width, "hidden", bias=parts.model.mlp_bias)
        self.out = parts.output(parts.mlp_width, "hidden", bias=parts.model.mlp_bias)

    def __call__(self, x: jax.Array, call: Call) -> jax.Array:
        return self.out(jnp.square(jax.nn.relu(self.value(x))))


class Identity(MLP, kind="identity"):
    """Keeps the MLP's norm and residual, as the BASED paper's synthetic experiments do."""

    def __call__(self, x: jax.Array, call: Call) -> jax.Array:
        return x


class NoMLP(MLP, kind="none"):
    """Our blocks leave its branch out, and in any other it adds nothing."""

    def __call__(self, x: jax.Array, call: Call) -> jax.Array:
        return jnp.zeros_like(x)
