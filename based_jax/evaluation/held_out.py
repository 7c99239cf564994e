"""A run's scores on its own held-out data, whatever its kind."""

from functools import partial
from typing import Any

from jax.sharding import Mesh

from based_jax.config.schema import TrainConfig
from based_jax.data.protocol import Judge, TrainingData
from based_jax.evaluation.accuracy import predict
from based_jax.evaluation.perplexity import total_loss
from based_jax.model.language_model import LanguageModel


def held_out_scores(
    model: LanguageModel, data: TrainingData, split: str, mesh: Mesh, settings: TrainConfig
) -> dict[str, Any]:
    """Empty if the run has no such data."""
    where: Any = {"mesh": mesh, "batch_size": settings.batch_size // settings.microbatches}
    judge = Judge(partial(total_loss, model, **where), partial(predict, model, **where))
    return data.scores(split, judge) if split in data.checksums else {}
