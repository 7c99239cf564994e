"""Mamba-2's own block, around the rule that `scalar_decay` also uses."""

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from based_jax.mixers.parts.filtered import empty_histories, filtered
from based_jax.mixers.parts.kernel_choice import KernelChoice, kernel_options
from based_jax.mixers.recurrent import RecurrentMixer
from based_jax.mixers.scalar_decay import Memory
from based_jax.nn import checks
from based_jax.nn.layers import head_decays, merge_heads, parameter, scaled, split_heads
from based_jax.nn.linear import linear_recurrence
from based_jax.nn.parts import Parts
from pallas_kernels.errors import UserError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mamba2Config(KernelChoice):
    """Mamba-2. In its own paper the layers have no MLP: for that, set `model.mlp` to `none`.

    Attributes:
        heads: the number of heads, among which the channels are divided.
        state_dim: the width of the queries and keys, which that paper calls C and B.
        expansion: the number of channels, as a multiple of the width.
        groups: the number of query and key heads, and of the groups that are normalised apart.
        taps: the span of the convolution.
        bias: gives the projections biases.
        conv_bias: gives the convolution a bias.
        norm_epsilon: the ε of the norm on the output.
        min_step: the least that Δ may be.
        max_step: the most, if there is a limit.
        channels: the number of channels, in place of `expansion` times the width.
        output_norm: whether the norm on the output comes `after_gate` or `before_gate`, or `none`.
        output_bias: whether the output projection has a bias, if that differs from `bias`.
        projection_scales: five numbers, which multiply the gate, v, k, q and Δ as projected.
    """

    heads: int = 16
    state_dim: int = 128
    expansion: int = 2
    groups: int = 1
    taps: int = 4
    bias: bool = False
    conv_bias: bool = True
    norm_epsilon: float = 1e-5
    min_step: float = 0.0
    max_step: float | None = None
    channels: int | None = None
    output_norm: Literal["after_gate", "before_gate", "none"] = "after_gate"
    output_bias: bool | None = None
    projection_scales: tuple[float, ...] = (1.0,) * 5

    def __post_init__(self) -> None:
        checks.at_least(1, self, "heads", "state_dim", "expansion", "groups", "taps", "channels")
        checks.at_least(0, self, "norm_epsilon", "min_step")
        checks.at_least(self.min_step, self, "max_step")
        checks.divides(self, "groups", "heads")
        checks.literals(self)
        if len(self.projection_scales) != 5:
            raise UserError("projection_scales must be five: for the gate, v, k, q and Δ")


class Mamba2(RecurrentMixer[Memory], kind="mamba2", config=Mamba2Config):
    """S_t = exp(-Δ_t·rate) S_{t-1} + Δ_t k_t v_tᵀ and y_t = norm((S_tᵀ q_t + D v_t) ⊙ SiLU(gate)).

    q, k and v pass a short convolution and SiLU first.
    """

    state_key = "state_dim"
    fused = True
    sequence_parallel = True

    @classmethod
    def implied_settings(cls, config: Mamba2Config, width: int) -> dict[str, Any]:
        return {"channels": config.expansion * width, "output_bias": config.bias}

    @classmethod
    def unused_settings(cls, config: Mamba2Config) -> list[str]:
        return ["expansion", *["norm_epsilon"] * (config.output_norm == "none")]

    def make_layers(self, config: Mamba2Config, parts: Parts) -> None:
        self.config, heads = config, config.heads
        channels = config.channels or config.expansion * parts.width
        self.value_dim = checks.head_width(channels, heads)
        project = functools.partial(parts.project, bias=config.bias)
        sizes = (*[config.groups * config.state_dim] * 2, channels)
        self.query, self.key, self.value = map(project, sizes)
        self.convs = nnx.List([parts.conv(n, config.taps, bias=config.conv_bias) for n in sizes])
        self.step = project(heads)
        self.step_bias, self.log_rate = head_decays(parts.rngs, heads)
        self.skip = parameter(jnp.ones(heads), decayed=False)
        self.gate = project(channels)
        if config.output_norm != "none":
            self.gain = parameter(jnp.ones(channels))
        output_bias = config.bias if config.output_bias is None else config.output_bias
        self.out = parts.output(channels, bias=output_bias)

    def empty_memory(self, batch_size: int, max_length: int | None) -> Memory:
        shape = (batch_size, self.config.heads, self.config.state_dim, self.value_dim)
        return Memory(empty_histories(self.convs, batch_size), jnp.zeros(shape, jnp.float32))

    def mix(
        self, x: jax.Array, memory: Memory, documents: jax.Array | None
    ) -> tuple[jax.Array, Memory]:
        config = self.config
        layers = self.gate, self.value, self.key, self.query, self.step
        gate, v, k, q, step = (
            scaled(layer(x), scale).astype(layer.dtype)
            for layer, scale in zip(layers, config.projection_scales, strict=True)
        )
        qkv, histories = filtered(self.convs, (q, k, v), memory.histories, documents)
        q, k = (split_heads(jax.nn.silu(a), config.groups) for a in qkv[:2])
        v = split_heads(jax.nn.silu(qkv[2]), config.heads)
        step = jax.nn.softplus(step + self.step_bias[...])
        step = jnp.clip(step, config.min_step or None, config.max_step)
        options: Any = kernel_options(config) | {"log_decay": -step * jnp.exp(self.log_rate[...])}
        written = (v * step[..., None]).astype(v.dtype)
        y, matrices = linear_recurrence(q, k, written, memory.matrices, documents, **options)
        y, gate = merge_heads(y + self.skip[...][:, None] * v), jax.nn.silu(gate)
        if config.output_norm == "after_gate":
            y = self._normalised(y * gate)
        else:
            y = gate * (y if config.output_norm == "none" else self._normalised(y))
        return self.out(y), Memory(histories, matrices)

    def _normalised(self, y: jax.Array) -> jax.Array:
        y = split_heads(y, self.config.groups)
        y *= jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + self.config.norm_epsilon)
        return merge_heads(y) * self.gain[...]

    def mixing_flops(self, length: int) -> float:
        return 4 * self.config.heads * self.config.state_dim * self.value_dim
