"""How many bits of a table a model must keep, to be exact or to reach an accuracy."""

import bisect
import math
from collections.abc import Callable

import numpy as np

from based_jax.tasks import MQAR, Evaluation, Hops, PermutationComposition, Task
from pallas_kernels.errors import UserError


def log2_arrangements(choices: int, count: int) -> float:
    """log₂ of the ways to give `count` entries different values out of `choices`."""
    if choices > count << 20:  # Two log-gammas this close would lose their difference.
        return count * math.log2(choices - (count - 1) / 2)
    return (math.lgamma(choices + 1) - math.lgamma(choices - count + 1)) / math.log(2)


def log2_subsets(choices: int, count: int) -> float:
    return log2_arrangements(choices, count) - log2_arrangements(count, count)


EXACT_BITS: dict[str, tuple[str, Callable[[int], float]]] = {
    "recall": ("n", float),
    "evaluation": ("n log₂ n", lambda n: n * math.log2(n)),
    "permutation": ("log₂ n!", lambda n: log2_arrangements(n, n)),
    "two_sum": ("log₂ C(n², n - 1)", lambda n: log2_subsets(n * n, n - 1)),
}
"""The state that exact answers need for n entries. Recall stores a bit each; 2-Sum has M = n²."""


def largest_table(task: str, bits: int) -> int:
    """The largest n that a state of `bits` does not rule out."""
    return bisect.bisect_right(range(1, bits + 3), bits + 1e-9, key=EXACT_BITS[task][1])


def log2_value_sets(values: int, block: int) -> float:
    """log₂ Σ_j C(n, j) for j from 1 to B: the sets of values that B tokens can hold."""
    sizes = range(1, min(block, values) + 1)
    return float(np.logaddexp2.reduce([log2_subsets(values, size) for size in sizes]))


def table_bits(task: Task) -> float:
    """The entropy of the tables, all of which exact answers need."""
    if isinstance(task, Hops):
        return task.steps * task.entries * math.log2(task.size)
    return _table(task)[2]


def best_accuracy(task: Task, bits: float) -> float:
    """A bound on the mean accuracy, by Fano's inequality, if `bits` pass from table to queries.

    Answering each of n entries with accuracy a leaves at most h(a) + (1 - a) log₂(values - 1)
    bits of it unknown, and all the rest of the table's entropy must be in the state.
    """
    entries, values, entropy = _table(task)

    def needed(a: float) -> float:
        doubt = -a * math.log2(a) - (1 - a) * math.log2((1 - a) / (values - 1))
        return entropy - entries * doubt

    if bits >= entropy:
        return 1.0
    low, high = 1 / values, 1.0
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if needed(middle) <= bits else (low, middle)
    return high


def _table(task: Task) -> tuple[int, int, float]:
    """Its entries, the values that each may take, and its entropy in bits."""
    if isinstance(task, MQAR):
        return task.pairs, task.value_count, log2_arrangements(task.value_count, task.pairs)
    if isinstance(task, Evaluation | PermutationComposition):
        return task.size, task.size, EXACT_BITS[task.kind][1](task.size)
    raise UserError(f"{task.kind} is no single table of values, so this bound says nothing of it")
