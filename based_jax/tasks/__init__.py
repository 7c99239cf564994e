"""Synthetic tasks, each seeded and with an exact solver. They import NumPy and nothing else."""

from based_jax.tasks.base import Examples, Task
from based_jax.tasks.mqar import MQAR

__all__ = ["MQAR", "Examples", "Task"]

KINDS: dict[str, type[Task]] = {task.kind: task for task in (MQAR,)}
