"""The block of OLMo 2, which normalises what each branch gives and not what it reads."""

import jax

from based_jax.blocks.base import Block
from based_jax.blocks.call import Call


class PostNorm(Block, kind="post_norm"):
    """h ← h + norm(mixer(h)), then h ← h + norm(mlp(h))."""

    def forward(self, h: jax.Array, call: Call) -> jax.Array:
        if self.mixer_norm is not None:
            h = call.add(h, self.mixer_norm(call.mix(self.mixer, h)))
        if self.mlp_norm is not None:
            h = call.add(h, self.mlp_norm(self.mlp(h, call)))
        return h
