"""A recurrent model as a machine with finitely many states."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from based_jax.model.language_model import LanguageModel, State
from pallas_kernels.errors import UserError


class RoundedModel:
    """After every token, each number of the state is rounded to one of 2^`bits` levels.

    The levels span what that number takes on `samples` [count, length] at that position, or past
    their end at the last. Counters of tokens are the same for all inputs, and stay as they are.
    """

    def __init__(self, model: LanguageModel, bits: int, samples: np.ndarray) -> None:
        if not 1 <= bits <= 16:
            raise UserError(f"bits must be from 1 to 16, not {bits}")
        shapes = [jax.eval_shape(lambda n=n: model.init_state(1, n)) for n in (1, 1 << 16)]
        if shapes[0] != shapes[1]:
            raise UserError("this model's state grows with its input; give a recurrent one")
        self._model, self._steps = model, 2**bits - 1
        self.state_bits = bits * sum(x.size for x in _numbers(shapes[0]))
        self._ranges, state = [], model.init_state(len(samples), 1)
        for column in samples.T:
            _, state = _step(model, column, state)
            self._ranges.append([(x.min(axis=0), x.max(axis=0)) for x in _numbers(state)])
            state, _ = _round(state, self._ranges[-1], self._steps)

    def __call__(self, tokens: np.ndarray, thoughts: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Each position's likeliest token, and the state's levels [count, numbers] at the end.

        It then reads its own last output `thoughts` times, and those outputs are added.
        """
        outputs: list[Any] = []
        state = self._model.init_state(len(tokens), 1)
        for position in range(tokens.shape[1] + thoughts):
            column = tokens[:, position] if position < tokens.shape[1] else outputs[-1]
            output, state = _step(self._model, column, state)
            ranges = self._ranges[min(position, len(self._ranges) - 1)]
            state, levels = _round(state, ranges, self._steps)
            outputs.append(output)
        return np.stack(outputs, axis=1), np.asarray(levels)


def _is_number(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.floating)


def _numbers(state: Any) -> list[Any]:
    return list(filter(_is_number, jax.tree.leaves(state)))


@jax.jit
def _step(model: LanguageModel, column: jax.Array, state: State) -> tuple[jax.Array, Any]:
    logits, new_state = model(column[:, None], state=state)
    return logits[:, 0].argmax(axis=-1).astype(jnp.int32), new_state


@jax.jit
def _round(state: State, ranges: list, steps: int) -> tuple[State, jax.Array]:
    remaining, levels = iter(ranges), []

    def to_grid(x: jax.Array) -> jax.Array:
        low, high = next(remaining)
        spacing = jnp.maximum(high - low, 1e-30) / steps
        level = jnp.clip(jnp.round((x - low) / spacing), 0, steps)
        levels.append(level.reshape(len(x), -1).astype(jnp.int32))
        return (low + level * spacing).astype(x.dtype)

    state = jax.tree.map(lambda x: to_grid(x) if _is_number(x) else x, state)
    return state, jnp.concatenate(levels, axis=1)
