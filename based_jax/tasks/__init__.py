"""Synthetic tasks, each seeded and with an exact solver. They need NumPy and no JAX."""

from based_jax.tasks.base import Examples, Task
from based_jax.tasks.composition import Composition
from based_jax.tasks.copying import Copying, SelectiveCopying
from based_jax.tasks.hops import Hops
from based_jax.tasks.mqar import MQAR
from based_jax.tasks.recall import FuzzyRecall, NoisyRecall, ReassignedRecall
from based_jax.tasks.tables import Evaluation, PermutationComposition, TwoSum
from based_jax.tasks.words import Parity, Words

__all__ = [
    "MQAR",
    "Composition",
    "Copying",
    "Evaluation",
    "Examples",
    "FuzzyRecall",
    "Hops",
    "NoisyRecall",
    "Parity",
    "PermutationComposition",
    "ReassignedRecall",
    "SelectiveCopying",
    "Task",
    "TwoSum",
    "Words",
]

KINDS: dict[str, type[Task]] = {
    task.kind: task for task in map(globals().__getitem__, __all__) if hasattr(task, "kind")
}
