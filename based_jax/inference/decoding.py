"""The loop that writes tokens, as one program."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from based_jax.inference.sampling import NO_TOKEN, Sampler
from based_jax.model.language_model import LanguageModel, State
from based_jax.nn.axes import replicate
from pallas_kernels.core.chips import target_chip

# A GPU's loop goes back to the host to test its condition, unless it has a fixed count. So rows are
# tested once in a burst of steps. XLA can capture whole loops instead, but has crashed doing so.
GPU_BURST = 8


@functools.partial(jax.jit, static_argnames=("sampler", "capacity"), donate_argnames="state")
def decode(
    model: LanguageModel,
    state: State,
    logits: jax.Array,
    key: jax.Array,
    steps: int,
    stop_tokens: ArrayLike,
    sampler: Sampler,
    capacity: int,
) -> tuple[jax.Array, jax.Array, State]:
    """Up to `steps` tokens [batch, capacity], each row's length, and the state, to donate into."""

    def choose(logits: jax.Array, step: jax.Array, tokens: jax.Array, lengths: jax.Array) -> tuple:
        token = sampler.choose(logits, key, step)
        ended = (token == NO_TOKEN) | jnp.isin(token, stop_tokens)
        going = (step < steps) & (lengths == step) & ~ended
        return step + 1, tokens.at[:, step].set(token, mode="drop"), lengths + going

    def unfinished(carry: tuple) -> jax.Array:
        _, step, _, lengths = carry
        return (step < steps) & (lengths == step).any()

    def advance(carry: tuple) -> tuple:
        state, step, tokens, lengths = carry
        features, state = model.hidden(tokens[:, step - 1, None], state=state, jit_blocks=True)
        return state, *choose(model.logits(features[:, 0]), step, tokens, lengths)

    def burst(carry: tuple) -> tuple:
        return jax.lax.fori_loop(0, GPU_BURST, lambda _, carry: advance(carry), carry)

    empty = jnp.zeros((len(logits), capacity), jnp.int32)
    carry: tuple = (state, *choose(logits, jnp.int32(0), empty, empty[:, 0]))
    state, _, tokens, lengths = jax.lax.while_loop(
        unfinished, burst if _on_gpu() else advance, carry
    )
    return replicate(tokens), replicate(lengths), state


def _on_gpu() -> bool:
    return target_chip().family in ("hopper", "gpu")
