"""A run's scores on its own held-out data, whether that is text or a task."""

from typing import Any, Literal

from jax.sharding import Mesh

from based_jax.config.schema import TrainConfig
from based_jax.data.task_data import TaskData
from based_jax.data.training_data import TrainingData
from based_jax.evaluation.accuracy import accuracy
from based_jax.evaluation.perplexity import perplexity
from based_jax.model.language_model import LanguageModel


def held_out_scores(
    model: LanguageModel,
    data: TrainingData,
    split: Literal["validation", "test"],
    mesh: Mesh,
    settings: TrainConfig,
) -> dict[str, Any]:
    """Empty if the run has no such data."""
    rows = settings.batch_size // settings.microbatches
    if isinstance(data, TaskData):
        return accuracy(model, data, split, mesh, rows)
    return perplexity(model, data.held_out[split], mesh, rows) if split in data.held_out else {}
