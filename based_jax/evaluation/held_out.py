"""A run's scores on its own held-out data, whatever its kind."""

from typing import Any, Literal

from jax.sharding import Mesh

from based_jax.config.schema import TrainConfig
from based_jax.data.labelled import LabelledData
from based_jax.data.task_data import TaskData
from based_jax.data.training_data import TrainingData
from based_jax.evaluation.accuracy import accuracy, class_scores, predict
from based_jax.evaluation.perplexity import perplexity, summarise
from based_jax.model.language_model import LanguageModel


def held_out_scores(
    model: LanguageModel,
    data: TrainingData,
    split: Literal["validation", "test"],
    mesh: Mesh,
    settings: TrainConfig,
) -> dict[str, Any]:
    """Empty if the run has no such data. Each of several texts also has `loss/NAME` and so on."""
    rows = settings.batch_size // settings.microbatches
    if isinstance(data, TaskData):
        return accuracy(model, data, split, mesh, rows)
    if split not in data.held_out:
        return {}
    if isinstance(data, LabelledData):
        examples = data.held_out[split]
        return class_scores(examples, *predict(model, examples, mesh, rows), data.truncated[split])
    named = data.held_out_by_name[split]
    each = {name: perplexity(model, text, mesh, rows) for name, text in named.items()}
    if each and settings.eval_tokens:  # End to end, the first could use up the limit.
        total = sum(scores["loss"] * scores["tokens"] for scores in each.values())
        whole = summarise(total, sum(scores["tokens"] for scores in each.values()))
    else:
        whole = perplexity(model, data.held_out[split], mesh, rows)
    return whole | {f"{key}/{name}": x for name in each for key, x in each[name].items()}
