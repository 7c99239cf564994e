"""One layer: a sequence mixer and an MLP, each behind a norm and inside a residual."""

import functools
from typing import Any

import jax
from flax import nnx

from based_jax.mixers.base import Mixer, is_built_in, mixer_for
from based_jax.mixers.recurrent import RecurrentMixer
from based_jax.model.config import ModelConfig
from based_jax.nn.layers import INIT_STD, NORMS, SwiGLU, dropout, scaled
from pallas_kernels.core.segments import Arranged


class Block(nnx.Module):
    """h ← h + mixer(norm(h)), then h ← h + mlp(norm(h))."""

    def __init__(self, config: ModelConfig, mixer: Any, *, rngs: nnx.Rngs) -> None:
        width, dtype, norm = config.width, config.dtype, NORMS[config.norm]
        # Keeps the stream's variance independent of the number of branches that add to it.
        branches = len(config.layer_names) * (1 if config.mlp == "none" else 2)
        std, hidden = config.output_std or INIT_STD * branches**-0.5, config.mlp_width or 2 * width
        self.dropout, self.scale = config.dropout, config.residual_scale
        self.mixer_norm = norm(width, config.norm_epsilon)
        self.mixer = mixer_for(mixer)(width, mixer, output_std=std, dtype=dtype, rngs=rngs)
        self.mlp_norm = None if config.mlp == "none" else norm(width, config.norm_epsilon)
        self.mlp = (
            SwiGLU(width, hidden, bias=config.mlp_bias, output_std=std, dtype=dtype, rngs=rngs)
            if config.mlp == "swiglu"
            else None
        )

    def __call__(
        self, h: jax.Array, state: Any, segment_ids: Any, key: jax.Array | None = None
    ) -> tuple[jax.Array, Any]:
        mix: Any = self.mixer
        if isinstance(segment_ids, Arranged) and not _takes_arranged(mix):
            segment_ids = segment_ids.ids
        if key is not None and mix.takes_key:
            mix = functools.partial(mix, key=jax.random.fold_in(key, 2))
        mixed, state = mix(self.mixer_norm(h), state=state, segment_ids=segment_ids)
        return self.after_mixing(h, mixed, key), state

    def after_mixing(
        self, h: jax.Array, mixed: jax.Array, key: jax.Array | None = None
    ) -> jax.Array:
        h += scaled(dropout(mixed, self.dropout, key, 0), self.scale)
        if self.mlp_norm is not None:
            x = self.mlp_norm(h)
            h += scaled(
                dropout(x if self.mlp is None else self.mlp(x), self.dropout, key, 1), self.scale
            )
        return h


def _takes_arranged(mixer: Mixer) -> bool:
    """A user's own `__call__` is promised plain ids."""
    return is_built_in(mixer) or type(mixer).__call__ is RecurrentMixer.__call__
