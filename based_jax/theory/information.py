"""How accurate any model can be that keeps only so many bits of a table."""

import math

from based_jax.tasks import MQAR, Task
from pallas_kernels.errors import UserError


def log2_arrangements(choices: int, count: int) -> float:
    """log₂ of the ways to give `count` entries different values out of `choices`."""
    return (math.lgamma(choices + 1) - math.lgamma(choices - count + 1)) / math.log(2)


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
    raise UserError(f"{task.kind} is no single table of values, so this bound says nothing of it")
