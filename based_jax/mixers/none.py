"""No mixer, for a layer that has only its MLP, or whose block does its own mixing."""

import dataclasses

import jax
import jax.numpy as jnp

from based_jax.mixers.base import Mixer


@dataclasses.dataclass(frozen=True)
class NoMixerConfig:
    """No mixer. It has no settings."""


class NoMixer(Mixer[tuple], kind="none", config=NoMixerConfig):
    """Our blocks leave its branch out, and in any other it adds nothing."""

    state_rank = 4
    sequence_parallel = True

    def init_state(self, batch_size: int, max_length: int | None = None) -> tuple:
        return ()

    def __call__(
        self, x: jax.Array, state: tuple | None = None, *, segment_ids: jax.Array | None = None
    ) -> tuple[jax.Array, tuple | None]:
        return jnp.zeros_like(x), state
