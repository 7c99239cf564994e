"""Accuracy on a synthetic task, or of a classifier."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from based_jax.data.batches import Batch
from based_jax.data.task_data import rows_of
from based_jax.inference.sampling import NO_TOKEN
from based_jax.model.language_model import LanguageModel
from based_jax.model.loss import at_positions, token_losses
from based_jax.nn.axes import replicate
from based_jax.system import hosts
from based_jax.system.compiling import jit_per_model
from based_jax.system.mesh import BatchLayout
from based_jax.tasks.base import Examples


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


@jit_per_model
def _predict(model: LanguageModel, batch: Batch) -> tuple[jax.Array, jax.Array]:
    features = at_positions(model.hidden(batch.tokens)[0], batch.positions)
    logits = model.logits(features)
    predictions = jnp.where(jnp.isfinite(logits).all(axis=-1), logits.argmax(axis=-1), NO_TOKEN)
    return replicate(predictions), replicate(token_losses(model, features, batch.labels))
