"""Each layer's values are mixed with the first layer's (Zhou et al., 2024)."""

import jax
import jax.numpy as jnp

from based_jax import Block, nn

HEADS, WINDOW = 2, 6


class ValueResidual(Block):
    def make_layers(self, config, parts):
        self.head_dim = parts.width // HEADS
        self.norm, self.mlp_norm, self.mlp = parts.norm(), parts.norm(), parts.mlp()
        self.query, self.key, self.value = (parts.project(parts.width) for _ in range(3))
        self.out = parts.output(parts.width)
        self.share = nn.parameter(jnp.zeros(1), decayed=False) if parts.index else None

    def empty_memory(self, batch_size, max_length):
        return nn.empty_cache(batch_size, HEADS, self.head_dim, max_length, window=WINDOW)

    def forward(self, h, call):
        x = self.norm(h)
        q, k, v = (nn.split_heads(p(x), HEADS) for p in (self.query, self.key, self.value))
        first = call.shared.setdefault("values", v)
        if self.share is not None:
            v += jax.nn.sigmoid(self.share[...]) * (first - v)
        y, call.memory = nn.attention(q, k, v, call.memory, call.documents, window=WINDOW)
        h = call.add(h, self.out(nn.merge_heads(y)))
        return call.add(h, self.mlp(self.mlp_norm(h), call))
