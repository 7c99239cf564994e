"""Gated DeltaNet: a decaying memory that overwrites what a key held before."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from based_jax.mixers.parts.kernel_choice import kernel_options
from based_jax.mixers.scalar_decay import Inputs, ScalarDecay, ScalarDecayConfig
from based_jax.nn.linear import linear_recurrence
from based_jax.nn.parts import Parts


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedDeltaNetConfig(ScalarDecayConfig):
    """Gated DeltaNet.

    Attributes:
        negative_eigenvalues: lets β reach 2, so that a key can also flip what it held. Parity
            needs that.
    """

    negative_eigenvalues: bool = False


class GatedDeltaNet(ScalarDecay, kind="gated_deltanet", config=GatedDeltaNetConfig):
    """S_t = a_t (I - β_t k_t k_tᵀ) S_{t-1} + β_t k_t v_tᵀ, with unit keys and β = sigmoid(·)."""

    config: GatedDeltaNetConfig

    def make_layers(self, config: ScalarDecayConfig, parts: Parts) -> None:
        super().make_layers(config, parts)
        self.strength = parts.project(self.writes * config.heads)

    def rule(self, t: Inputs, matrices: Any, documents: jax.Array | None) -> tuple[jax.Array, Any]:
        return self.delta_rule(t.q, t.k, t.v, t.log_decay, self.strength(t.x), matrices, documents)

    def delta_rule(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        log_decay: jax.Array,
        strength_logits: jax.Array,
        matrices: Any,
        documents: jax.Array | None,
    ) -> tuple[jax.Array, Any]:
        q, k = unit(q) * self.key_dim**-0.5, unit(k)
        strength, options = jax.nn.sigmoid(strength_logits), kernel_options(self.config)
        if self.config.negative_eigenvalues:
            strength *= 2
        return linear_recurrence(
            q, k, v, matrices, documents, log_decay=log_decay, strength=strength, **options
        )

    def mixing_flops(self, length: int) -> float:
        reading_by_keys = 2 * self.writes * self.config.heads * self.key_dim * self.value_dim
        return super().mixing_flops(length) + reading_by_keys


def unit(x: jax.Array) -> jax.Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)
