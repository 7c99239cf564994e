"""One layer: a mixer and an MLP, and the norms and residuals around them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from based_jax.blocks.call import Call
from based_jax.blocks.mlps import MLP, NoMLP
from based_jax.blocks.parts import LayerPart, LayerParts
from based_jax.mixers.base import grown_if_larger, mixers_in
from based_jax.mixers.none import NoMixer
from based_jax.nn import kinds
from based_jax.nn.softmax import with_caches_grown, without_caches
from pallas_kernels.core import segments
from pallas_kernels.errors import UserError


class BlockState(NamedTuple):
    mixers: dict[str, Any]
    memory: Any
    segment: jax.Array


class Block(LayerPart, kind="pre_norm"):
    """h ← h + mixer(norm(h)), then h ← h + mlp(norm(h)).

    Derive your own from it, as `class Mine(Block)` or `class Mine(Block, config=MyConfig)`, and
    replace `make_layers`, `forward` or both. A config then names it as `model.block=module:Mine`.
    """

    role = "block"

    def __init__(self, config: Any, parts: LayerParts) -> None:
        self.residual_dropout = parts.model.dropout
        self.residual_scale = parts.model.residual_scale
        self.make_layers(config, parts)
        # Only its mixer then looks at the documents, and that mixer's state is all that it keeps.
        self.is_plain = self.kind in ("pre_norm", "post_norm") and kinds.is_built_in(
            parts.layer.mlp
        )

    def make_layers(self, config: Any, parts: LayerParts) -> None:
        """Sets the block's layers as attributes."""
        self.mixer = parts.mixer()
        self.mixer_norm = None if isinstance(self.mixer, NoMixer) else parts.norm()
        self.mlp = parts.mlp()
        self.mlp_norm = None if isinstance(self.mlp, NoMLP) else parts.norm()

    def forward(self, h: jax.Array, call: Call) -> jax.Array:
        """From the residual stream [batch, time, width], in float32, to the next."""
        if self.mixer_norm is not None:
            h = call.add(h, call.mix(self.mixer, self.mixer_norm(h)))
        if self.mlp_norm is not None:
            h = call.add(h, self.mlp(self.mlp_norm(h), call))
        return h

    def empty_memory(self, batch_size: int, max_length: int | None) -> Any:
        """What it keeps between calls besides its mixers' states, as `RecurrentMixer`'s does."""
        return None

    def grow_state(self, state: Any, wanted: Any) -> Any:
        """That memory in the larger shapes of `wanted`. A cache of `nn.attention` needs none."""
        return with_caches_grown(state, wanted, self.kind)

    def mixing_flops(self, length: int) -> float:
        """Forward FLOPs per token, beyond those of its weight matrices."""
        mlps = sum(m.extra_flops() for _, m in nnx.iter_modules(self) if isinstance(m, MLP))
        return mlps + sum(mixer.mixing_flops(length) for _, mixer in mixers_in(self))

    def init_state(self, batch_size: int, max_length: int | None = None) -> Any:
        states = {name: m.init_state(batch_size, max_length) for name, m in mixers_in(self)}
        if self.is_plain:
            return states["mixer"]
        memory = self.empty_memory(batch_size, max_length)
        return BlockState(states, memory, jnp.zeros(batch_size, jnp.int32))

    def __call__(
        self,
        h: jax.Array,
        state: Any = None,
        segment_ids: Any = None,
        key: jax.Array | None = None,
        shared: dict[str, Any] | None = None,
    ) -> tuple[jax.Array, Any, dict[str, Any]]:
        """The next residual stream and state, and what later layers are given."""
        if self.is_plain:
            call = Call(self, segment_ids, key, None if state is None else {"mixer": state})
            h = self.forward(h, call)
            return h, call.mixer_states and call.mixer_states["mixer"], shared or {}

        source = target = None
        if segment_ids is not None and not isinstance(segment_ids, segments.Arranged):
            segment_ids, source, target = segments.move_padding(segment_ids)
        call = Call(self, segment_ids, key, None if state is None else dict(state.mixers))
        call.shared = dict(shared or {})
        segment: Any = None if state is None else state.segment
        if segment_ids is not None:
            call.documents, segment = segment_ids.after(segment)
        if state is None:
            call.memory = without_caches(self.empty_memory(*h.shape[:2]))
        else:
            call.memory = state.memory
        out = self.forward(segments.permute(h, source), call)
        if getattr(out, "shape", None) != h.shape:
            raise UserError(
                f"{type(self).__name__}.forward must return one array of the shape {h.shape}; "
                "to keep a memory, set `call.memory`"
            )
        for name, mixer in mixers_in(self):
            # Called directly, it would forget between calls and read across documents.
            if name not in call.mixed and not isinstance(mixer, NoMixer):
                raise UserError(
                    f"{type(self).__name__}.forward does not run its `{name}` through `call.mix`, "
                    "which carries the state and the documents; do so, or do not make that mixer"
                )
        state = state and BlockState(call.mixer_states or {}, call.memory, segment)
        return segments.permute(out.astype(h.dtype), target), state, call.shared


def grown(block: Block, state: Any, wanted: Any) -> Any:
    """A block's whole state in the shapes of `wanted`, which are for a larger `max_length`."""
    if block.is_plain:
        return grown_if_larger(block.mixer, state, wanted)
    mixers = {n: grown_if_larger(m, state.mixers[n], wanted.mixers[n]) for n, m in mixers_in(block)}
    return state._replace(mixers=mixers, memory=grown_if_larger(block, state.memory, wanted.memory))
