"""Mamba-2's own block, around the rule that `scalar_decay` also uses."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from based_jax.mixers.parts.kernel_choice import KernelChoice, kernel_options
from based_jax.mixers.recurrent import RecurrentMixer
from based_jax.mixers.scalar_decay import Memory
from based_jax.nn import checks
from based_jax.nn.layers import merge_heads, parameter, split_heads, step_bias
from based_jax.nn.linear import linear_recurrence
from based_jax.nn.parts import Parts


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

    def __post_init__(self) -> None:
        checks.at_least(1, self, "heads", "state_dim", "expansion", "groups", "taps")
        checks.at_least(0, self, "norm_epsilon", "min_step")
        checks.at_least(self.min_step, self, "max_step")
        checks.divides(self, "groups", "heads")


class Mamba2(RecurrentMixer[Memory], kind="mamba2", config=Mamba2Config):
    """S_t = exp(-Δ_t·rate) S_{t-1} + Δ_t k_t v_tᵀ and y_t = norm((S_tᵀ q_t + D v_t) ⊙ SiLU(gate)).

    q, k and v pass a short convolution and SiLU first.
    """

    state_key = "state_dim"
    fused = True
    sequence_parallel = True

    def make_layers(self, config: Mamba2Config, parts: Parts) -> None:
        self.config, heads, channels = config, config.heads, config.expansion * parts.width
        self.value_dim = checks.head_width(channels, heads)
        project = functools.partial(parts.project, bias=config.bias)
        sizes = (*[config.groups * config.state_dim] * 2, channels)
        self.query, self.key, self.value = map(project, sizes)
        self.convs = nnx.List([parts.conv(n, config.taps, bias=config.conv_bias) for n in sizes])
        self.step, self.step_bias = project(heads), step_bias(parts.rngs, heads)
        rate = jax.random.uniform(parts.rngs.params(), (heads,), jnp.float32, 1, 16)
        self.log_rate = parameter(jnp.log(rate), decayed=False)
        self.skip = parameter(jnp.ones(heads), decayed=False)
        self.gate, self.gain = project(channels), parameter(jnp.ones(channels))
        self.out = parts.output(channels, bias=config.bias)

    def empty_memory(self, batch_size: int, max_length: int | None) -> Memory:
        shape = (batch_size, self.config.heads, self.config.state_dim, self.value_dim)
        histories = tuple(conv.empty_history(batch_size) for conv in self.convs)
        return Memory(histories, jnp.zeros(shape, jnp.float32))

    def mix(
        self, x: jax.Array, memory: Memory, documents: jax.Array | None
    ) -> tuple[jax.Array, Memory]:
        config = self.config
        paths = zip((self.query, self.key, self.value), self.convs, memory.histories, strict=True)
        qkv, histories = zip(*(conv.over(p(x), h, documents) for p, conv, h in paths), strict=True)
        q, k = (split_heads(jax.nn.silu(a), config.groups) for a in qkv[:2])
        v = split_heads(jax.nn.silu(qkv[2]), config.heads)
        step = jax.nn.softplus(self.step(x) + self.step_bias[...])
        step = jnp.clip(step, config.min_step or None, config.max_step)
        options: Any = kernel_options(config) | {"log_decay": -step * jnp.exp(self.log_rate[...])}
        written = (v * step[..., None]).astype(v.dtype)
        y, matrices = linear_recurrence(q, k, written, memory.matrices, documents, **options)
        y = merge_heads(y + self.skip[...][:, None] * v) * jax.nn.silu(self.gate(x))
        y = split_heads(y, config.groups)
        y *= jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + config.norm_epsilon)
        return self.out(merge_heads(y) * self.gain[...]), Memory(histories, matrices)

    def mixing_flops(self, length: int) -> float:
        return 4 * self.config.heads * self.config.state_dim * self.value_dim
