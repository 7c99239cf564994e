"""The BASED paper's data-independent BaseConv, and two networks of it set by hand.

A layer has one linear map, one causal convolution and one gate, so it at most doubles the degree.
"""

from typing import NamedTuple

import numpy as np

from based_jax.tasks import MQAR
from based_jax.theory.retrieval import binary, bit_count
from pallas_kernels.errors import UserError

MAX_WIDTH = 4096


class BaseConv(NamedTuple):
    """y = (u W + b) ⊙ (h ∗ u + c). W is [width, width]; b, h and c are [length, width]."""

    matrix: np.ndarray
    bias: np.ndarray
    taps: np.ndarray
    conv_bias: np.ndarray

    @classmethod
    def zeros(cls, length: int, width: int) -> "BaseConv":
        return cls(np.zeros((width, width)), *np.zeros((3, length, width)))

    def __call__(self, u: np.ndarray) -> np.ndarray:
        convolved, used = self.conv_bias + np.zeros_like(u), self.taps.any(axis=0)
        for lag in np.flatnonzero(self.taps.any(axis=1)):
            convolved[:, lag:, used] += self.taps[lag, used] * u[:, : u.shape[1] - lag, used]
        return (u @ self.matrix + self.bias) * convolved

    def keep(self, channels: np.ndarray) -> None:
        self.bias[:, channels] = self.taps[0, channels] = 1

    def copy(self, sources: np.ndarray, channels: np.ndarray, gate: np.ndarray | float = 1) -> None:
        """Each channel takes the sum of the sources that broadcast to it, times `gate`."""
        self.matrix[sources, channels], self.conv_bias[:, channels] = 1, gate


class Network(NamedTuple):
    """Layers, and the channels of the last that hold the result."""

    layers: list[BaseConv]
    result: np.ndarray

    @property
    def depth(self) -> int:
        return len(self.layers)

    @property
    def width(self) -> int:
        return len(self.layers[0].matrix)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """`inputs` [count, length, channels] fill the first channels, and zeros the rest."""
        u = np.pad(inputs.astype(np.float64), ((0, 0), (0, 0), (0, self.width - inputs.shape[2])))
        for layer in self.layers:
            u = layer(u)
        return u[..., self.result]


def matching_network(bits: int, length: int = 2) -> Network:
    """For tokens of d bits: 1 where one equals the one before, and 0 where it does not.

    Its depth is 1 + ⌈log₂ d⌉, the least that degree 2d allows. Its first output means nothing.
    """
    if not 2 <= bits <= MAX_WIDTH or length < 2:
        raise UserError(f"matching takes 2 to {MAX_WIDTH} bits, and at least two tokens")
    # (2q - 1)(2k - 1) is 1 where two bits agree, and -1 where they differ.
    agree = BaseConv.zeros(length, bits)
    agree.matrix[:], agree.taps[1] = 2 * np.eye(bits), 2
    agree.bias[:] = agree.conv_bias[:] = -1
    tree = _product_tree(np.arange(bits)[None], np.zeros(0, int), length, bits)
    # The next layer reads each x as (x + 1) / 2.
    first = tree[0]
    first.bias[:] += first.matrix.sum(axis=0) / 2
    first.conv_bias[:] += first.taps[0] / 2
    first.matrix[:] /= 2
    first.taps[:] /= 2
    return Network([agree, *tree], np.array([0]))


def recall_network(task: MQAR) -> Network:
    """For one-hot tokens: the bits of the value of each key that recurs, and otherwise 0.

    Its depth is 5 + ⌈log₂ ⌈log₂ (pairs + 1)⌉⌉, and its width O(N log N) for N tokens and ids.
    """
    ids, pairs, length = task.vocab_size, task.pairs, task.length
    code_bits, value_bits = bit_count(pairs + 1), bit_count(ids)
    shapes = [(ids,), (ids, code_bits), (pairs, code_bits), (pairs, value_bits)]
    edges = np.cumsum([0, *map(np.prod, shapes)])
    if edges[-1] > MAX_WIDTH:
        raise UserError(f"that needs {edges[-1]:,} channels, past {MAX_WIDTH:,}; shrink the task")
    token, memory, literals, values = (
        np.arange(start, stop).reshape(shape)
        for start, stop, shape in zip(edges, edges[1:], shapes, strict=False)
    )
    store, ask, spell, fetch, gather = (BaseConv.zeros(length, edges[-1]) for _ in range(5))
    # Pair s has the code s + 1, so that 0 stands for no match.
    codes, time = binary(1 + np.arange(pairs), pairs + 1), np.arange(length)[:, None]
    at_key, at_value = (time == 2 * np.arange(pairs) + offset for offset in (0, 1))

    # 1. Store each key's position code under that key, and each value's bits under its pair.
    store.copy(token[:, None], memory, (at_key @ codes)[:, None])
    store.matrix[token[:, None, None], values] = binary(np.arange(ids), ids)[:, None]
    store.conv_bias[:, values] = at_value[..., None]
    store.keep(token)
    # 2. Sum them over time, and let the query gate its own key's code.
    ask.matrix[token[:, None], memory] = ask.taps[:, memory] = 1
    ask.bias[:, values] = ask.taps[:, values] = 1
    # 3. For each pair, mark the bits of that code which are the pair's own, and multiply them.
    spell.matrix[memory[:, None], literals] = 2 * codes - 1
    spell.bias[:, literals], spell.conv_bias[:, literals] = 1 - codes, 1
    spell.keep(values)
    tree = _product_tree(literals, values, length, edges[-1])
    # 4. That one-hot selector gates the values, and a linear map adds them up.
    fetch.matrix[literals[:, :1], values] = fetch.taps[0, values] = 1
    gather.copy(values, values[0])
    return Network([store, ask, spell, *tree, fetch, gather], values[0])


def _product_tree(factors: np.ndarray, kept: np.ndarray, length: int, width: int) -> list[BaseConv]:
    """Leaves the product of each row of channels in its first."""
    layers = []
    while factors.shape[1] > 1:
        layer, half = BaseConv.zeros(length, width), factors.shape[1] // 2
        layer.matrix[factors[:, -half:], factors[:, :half]] = layer.taps[0, factors[:, :half]] = 1
        layer.keep(np.append(kept, factors[:, half:-half]))
        layers.append(layer)
        factors = factors[:, :-half]
    return layers
