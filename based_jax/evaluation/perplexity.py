"""Held-out loss and perplexity."""

import math

import jax
from jax.sharding import Mesh
from tqdm import tqdm

from based_jax.data.batches import Batch, HeldOut, stack
from based_jax.mesh import BatchLayout
from based_jax.model.language_model import LanguageModel
from based_jax.model.loss import token_losses


def perplexity(
    model: LanguageModel, held_out: HeldOut, mesh: Mesh, batch_size: int, *, progress: bool = False
) -> dict[str, float]:
    """The mean loss in nats over every token, its exponential, and the number of tokens."""
    layout = BatchLayout.holding(min(batch_size, len(held_out)), mesh)
    total = 0.0
    with jax.set_mesh(mesh):
        for start in tqdm(range(0, len(held_out), layout.batch_size), "eval", disable=not progress):
            batch = stack([held_out[start + row] for row in layout.rows])
            total += float(_summed_loss(model, layout.place(batch)))
    loss = total / held_out.tokens
    return {
        "loss": loss,
        "perplexity": math.inf if loss > 700 else math.exp(loss),
        "tokens": held_out.tokens,
    }


@jax.jit
def _summed_loss(model: LanguageModel, batch: Batch) -> jax.Array:
    features, _ = model.hidden(batch.tokens, segment_ids=batch.segment_ids)
    return token_losses(model, features, batch.labels).sum()
