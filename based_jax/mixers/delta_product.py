"""DeltaProduct: several steps of the delta rule at each token, which can rotate the memory."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from based_jax.mixers.gated_deltanet import GatedDeltaNet, GatedDeltaNetConfig
from based_jax.mixers.scalar_decay import Inputs
from based_jax.nn import checks


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaProductConfig(GatedDeltaNetConfig):
    """Gated DeltaProduct.

    Attributes:
        steps: the keys and values that each token writes, one after another.
    """

    negative_eigenvalues: bool = True
    steps: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.at_least(1, self, "steps")


class DeltaProduct(GatedDeltaNet, kind="delta_product", config=DeltaProductConfig):
    """Gated DeltaNet on a sequence `steps` times as long.

    The memory decays before a token's first step, and is read after its last.
    """

    config: DeltaProductConfig

    @property
    def writes(self) -> int:
        return self.config.steps

    def rule(self, t: Inputs, matrices: Any, documents: jax.Array | None) -> tuple[jax.Array, Any]:
        steps = self.writes

        def in_turn(x: jax.Array) -> jax.Array:
            """From [batch, time, heads, steps · dim] to [batch, time · steps, heads, dim]."""
            x = x.reshape(*x.shape[:3], steps, -1).swapaxes(2, 3)
            return jax.lax.collapse(x, 1, 3)

        strength = self.strength(t.x).reshape(*t.log_decay.shape, steps)
        log_decay = jnp.pad(t.log_decay[..., None], [(0, 0)] * 3 + [(0, steps - 1)])
        y, matrices = self.delta_rule(
            t.q.repeat(steps, axis=1),
            in_turn(t.k),
            in_turn(t.v),
            in_turn(log_decay)[..., 0],
            in_turn(strength)[..., 0],
            matrices,
            None if documents is None else documents.repeat(steps, axis=1),
        )
        return y[:, steps - 1 :: steps], matrices
