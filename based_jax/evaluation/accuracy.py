"""Accuracy on a synthetic task, or of a classifier."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from based_jax import hosts
from based_jax.data.batches import Batch
from based_jax.data.task_data import Split, TaskData, rows_of
from based_jax.mesh import BatchLayout
from based_jax.model.decoding import NO_TOKEN
from based_jax.model.language_model import LanguageModel
from based_jax.model.loss import at_positions, token_losses
from based_jax.sharding import replicate
from based_jax.tasks.base import Examples


def accuracy(
    model: LanguageModel, data: TaskData, split: Split, mesh: Mesh, batch_size: int
) -> dict[str, Any]:
    """Each test variation's scores under `sets`, and their plain means `accuracy` and `loss`."""
    sets = []
    for index, (settings, task, _) in enumerate(data.test):
        examples = data.held_out(split, index)
        predictions, losses = predict(model, examples, mesh, batch_size)
        sets.append(settings | {"loss": float(losses.mean())} | task.score(examples, predictions))
    means = {key: float(np.mean([s[key] for s in sets])) for key in ("accuracy", "loss")}
    return means | {"sets": sets}


def class_scores(
    examples: Examples, predictions: np.ndarray, losses: np.ndarray, truncated: int
) -> dict[str, Any]:
    """With `majority`, the accuracy of always naming these examples' commonest class."""
    return {
        "accuracy": float((predictions == examples.answers).mean()),
        "loss": float(losses.mean()),
        "majority": float(np.bincount(examples.answers[:, 0]).max() / len(predictions)),
        "examples": len(predictions),
        "truncated": truncated,
    }


def predict(
    model: LanguageModel, examples: Examples, mesh: Mesh, batch_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The likeliest token of the whole vocabulary, and the loss, at each label.

    Where the logits are not finite the token is `NO_TOKEN`, so that it is never counted right.
    """
    count = len(examples.tokens)
    layout = BatchLayout.holding(min(batch_size, count), mesh)
    parts = []
    for start in range(0, count, layout.batch_size):
        hosts.give_way()
        with jax.set_mesh(mesh):
            batch = layout.place(rows_of(examples, [start + r for r in layout.rows]))
            parts.append(jax.device_get(_predict(model, batch)))
    predictions, losses = (np.concatenate(column)[:count] for column in zip(*parts, strict=True))
    return predictions, losses


@jax.jit
def _predict(model: LanguageModel, batch: Batch) -> tuple[jax.Array, jax.Array]:
    features = at_positions(model.hidden(batch.tokens)[0], batch.positions)
    logits = model.logits(features)
    predictions = jnp.where(jnp.isfinite(logits).all(axis=-1), logits.argmax(axis=-1), NO_TOKEN)
    return replicate(predictions), replicate(token_losses(model, features, batch.labels))
