"""Held-out loss and perplexity."""

import math
from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

from based_jax import hosts
from based_jax.data.batches import Batch, HeldOut, stack
from based_jax.mesh import BatchLayout
from based_jax.model.language_model import LanguageModel
from based_jax.model.loss import IGNORED, token_losses
from based_jax.sharding import replicate
from pallas_kernels.errors import UserError


def perplexity(
    model: LanguageModel, held_out: HeldOut, mesh: Mesh, batch_size: int, *, progress: bool = False
) -> dict[str, float]:
    """The mean loss in nats over every token, its exponential, and the number of tokens."""
    total, count = 0.0, 0
    for losses, scored in row_losses(model, held_out, mesh, batch_size, progress=progress):
        total, count = total + losses.sum(), count + scored.sum()
    return summarise(total, count)


def summarise(total: float, tokens: float) -> dict[str, float]:
    if not tokens:
        raise UserError("the held-out data has no token to score; give other data")
    loss = float(total / tokens)
    return {
        "loss": loss,
        "perplexity": math.inf if loss > 700 else math.exp(loss),
        "tokens": int(tokens),
    }


def row_losses(
    model: LanguageModel, held_out: HeldOut, mesh: Mesh, batch_size: int, *, progress: bool = False
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each row in turn: each position's loss, and whether it is scored."""
    layout = BatchLayout.holding(min(batch_size, len(held_out)), mesh)
    for start in tqdm(range(0, len(held_out), layout.batch_size), "eval", disable=not progress):
        hosts.give_way()
        rows = hosts.together(lambda: stack([held_out[start + r] for r in layout.rows]))  # noqa: B023
        with jax.set_mesh(mesh):
            batch = layout.place(rows)
            losses, scored = (np.asarray(x)[: len(held_out) - start] for x in _losses(model, batch))
        yield from zip(losses.astype(np.float64), scored, strict=True)


@jax.jit
def _losses(model: LanguageModel, batch: Batch) -> tuple[jax.Array, jax.Array]:
    features, _ = model.hidden(batch.tokens, segment_ids=batch.segment_ids, jit_blocks=True)
    return replicate(token_losses(model, features, batch.labels)), replicate(
        batch.labels != IGNORED
    )
