"""One layer: a sequence mixer and an MLP, each behind a norm and inside a residual."""

from typing import Any

import jax
from flax import nnx

from based_jax.layers import INIT_STD, RMSNorm, SwiGLU
from based_jax.mixers.base import mixer_for
from based_jax.model.config import ModelConfig


class Block(nnx.Module):
    """h ← h + mixer(norm(h)), then h ← h + mlp(norm(h))."""

    def __init__(self, config: ModelConfig, mixer: Any, *, rngs: nnx.Rngs) -> None:
        width, dtype = config.width, config.dtype
        # Keeps the stream's variance independent of the number of branches that add to it.
        std = INIT_STD * (2 * len(config.layer_names)) ** -0.5
        self.mixer_norm = RMSNorm(width, config.norm_epsilon)
        self.mixer = mixer_for(mixer)(width, mixer, output_std=std, dtype=dtype, rngs=rngs)
        self.mlp_norm = RMSNorm(width, config.norm_epsilon)
        hidden = config.mlp_width or 2 * width
        self.mlp = SwiGLU(width, hidden, output_std=std, dtype=dtype, rngs=rngs)

    def __call__(
        self, h: jax.Array, state: Any, segment_ids: jax.Array | None
    ) -> tuple[jax.Array, Any]:
        mixed, state = self.mixer(self.mixer_norm(h), state=state, segment_ids=segment_ids)
        h += mixed
        return h + self.mlp(self.mlp_norm(h)), state
