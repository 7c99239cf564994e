"""The loop that writes tokens, as one program."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from based_jax.inference.sampling import Sampler
from based_jax.model.language_model import LanguageModel, State
from based_jax.nn.axes import replicate
from pallas_kernels.core.dispatch import target_chip

# A GPU's loop goes back to the host to test its condition, unless it is inside a command buffer
# or has a fixed count. So XLA may capture loops, and rows are tested once in a burst of steps.
CAPTURE_FLAG = "xla_gpu_enable_command_buffer"
CAPTURED = "FUSION,DYNAMIC_SLICE_FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE"
GPU_BURST = 8
# Ends a row whose logits are not finite, in the place of a stop token.
NO_TOKEN = -1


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
        token = sampler(logits, jax.random.fold_in(key, step)).astype(jnp.int32)
        finite = jnp.isfinite(logits[:, : sampler.vocab_size]).all(axis=-1)
        token = jnp.where(finite, token, NO_TOKEN)
        going = (step < steps) & (lengths == step) & finite & ~jnp.isin(token, stop_tokens)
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


def compiler_options() -> dict[str, Any]:
    """For the outermost `jit` around `decode`. The user's own choice, in XLA_FLAGS, stands."""
    ours = _on_gpu() and CAPTURE_FLAG not in os.environ.get("XLA_FLAGS", "")
    return {CAPTURE_FLAG: CAPTURED} if ours else {}


def compiled_decode() -> Any:
    """`decode`, jitted for the chip in use."""
    return _jitted(tuple(compiler_options().items()))


@functools.cache
def _jitted(options: tuple) -> Callable[..., Any]:
    static = ("sampler", "capacity")
    return jax.jit(
        decode, static_argnames=static, donate_argnames="state", compiler_options=dict(options)
    )


def _on_gpu() -> bool:
    return target_chip().family in ("hopper", "gpu")
