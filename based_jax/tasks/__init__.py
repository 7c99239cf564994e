"""Synthetic tasks, each seeded and with an exact solver. They need NumPy and no JAX."""

from based_jax.tasks.base import Examples, Task
from based_jax.tasks.composition import Composition
from based_jax.tasks.hops import Hops
from based_jax.tasks.mqar import MQAR
from based_jax.tasks.tables import Evaluation, PermutationComposition, TwoSum

__all__ = [
    "MQAR",
    "Composition",
    "Evaluation",
    "Examples",
    "Hops",
    "PermutationComposition",
    "Task",
    "TwoSum",
]

KINDS: dict[str, type[Task]] = {
    task.kind: task
    for task in (MQAR, Composition, Hops, Evaluation, PermutationComposition, TwoSum)
}
