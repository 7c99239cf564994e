"""ReBased (Aksenov et al., 2024): a quadratic weight that, unlike Taylor's, can reach zero."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from based_jax.mixers.parts.kernel_choice import KernelChoice, kernel_options
from based_jax.mixers.recurrent import RecurrentMixer
from based_jax.nn import checks
from based_jax.nn.layers import LayerNorm, merge_heads, split_heads
from based_jax.nn.linear import linear_recurrence
from based_jax.nn.parts import Parts

EPSILON = 1e-6


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReBasedConfig(KernelChoice):
    """ReBased. A fused back end takes a `feature_dim` of at most 15.

    Attributes:
        heads: the number of heads.
        feature_dim: d', the width of a head's queries and keys.
    """

    heads: int = 16
    feature_dim: int = 16

    def __post_init__(self) -> None:
        checks.at_least(1, self, "heads")
        checks.at_least(2, self, "feature_dim")


class ReBased(RecurrentMixer[jax.Array], kind="rebased", config=ReBasedConfig):
    """y_i = Σ_{j≤i} κ_ij v_j / (Σ_{j≤i} κ_ij + ε), where κ = (q_i·k_j)²/d' after a LayerNorm."""

    state_key = "feature_dim"
    sequence_parallel = True

    def make_layers(self, config: ReBasedConfig, parts: Parts) -> None:
        self.config, dim = config, config.feature_dim
        self.value_dim = checks.head_width(parts.width, config.heads)
        self.query, self.key = (parts.project(config.heads * dim) for _ in range(2))
        self.query_norm, self.key_norm = LayerNorm(dim), LayerNorm(dim)
        self.value, self.out = parts.project(parts.width), parts.output(parts.width)

    def empty_memory(self, batch_size: int, max_length: int | None) -> jax.Array:
        """The last column is the denominator's."""
        pairs = self.config.feature_dim * (self.config.feature_dim + 1) // 2
        return jnp.zeros((batch_size, self.config.heads, pairs, self.value_dim + 1), jnp.float32)

    def mix(
        self, x: jax.Array, memory: jax.Array, documents: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        q, k, v = (split_heads(p(x), self.config.heads) for p in (self.query, self.key, self.value))
        q, k = _products(self.query_norm(q)), _products(self.key_norm(k))
        # In float32, since a small weight is what is left when large products cancel.
        v = jnp.concatenate([v, jnp.ones_like(v[..., :1])], axis=-1, dtype=jnp.float32)
        y, memory = linear_recurrence(q, k, v, memory, documents, **kernel_options(self.config))
        total = jnp.maximum(y[..., -1:], 0) + EPSILON
        return self.out(merge_heads(y[..., :-1] / total)), memory

    def mixing_flops(self, length: int) -> float:
        dim = self.config.feature_dim
        return 2 * self.config.heads * dim * (dim + 1) * (self.value_dim + 1)


def _products(x: jax.Array) -> jax.Array:
    """φ(x), for which φ(q)·φ(k) = (q·k)²/d'."""
    first, second = np.triu_indices(dim := x.shape[-1])
    counts = np.where(first == second, 1, 2)
    return x[..., first] * x[..., second] * np.float32((counts / dim) ** 0.5)
