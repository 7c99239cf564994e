"""What a step minimises: `objective(model, batch)`, a mean over the batch's labels."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from based_jax.model.language_model import LanguageModel, Remat
from based_jax.model.loss import at_positions, summed_loss
from based_jax.system.token_ids import IGNORED
from pallas_kernels.errors import UserError

_ARRAYS = jax.Array, np.ndarray, jax.ShapeDtypeStruct
Figures = dict[str, jax.Array]
# A row of metrics has these already.
RESERVED = (
    *("step", "loss", "gradient_norm", "failures", "learning_rate", "tokens", "tokens_per_second"),
    *("model_flops_per_second", "mfu", "finished", "workdir", "plot", "warning", "auxiliary_loss"),
)


@dataclasses.dataclass(frozen=True)
class Microbatch:
    """What an objective is given, besides the model.

    Attributes:
        tokens: [batch, time].
        labels: the token to predict at each position, or -100 where none is scored.
        segment_ids: [batch, time], or None if each row is one document.
        positions: None if `labels` is [batch, time]; otherwise where its columns lie in time.
        key: a random key, new for each microbatch, and the same when the run is resumed.
    """

    tokens: jax.Array
    labels: jax.Array
    segment_ids: jax.Array | None
    positions: jax.Array | None
    key: jax.Array
    remat: Remat = "none"

    def features(self, model: LanguageModel, *, dropout: bool = True) -> jax.Array:
        """What the head reads at each column of `labels`, with the run's `train.remat`."""
        features, _ = model.hidden(
            self.tokens,
            segment_ids=self.segment_ids,
            remat=self.remat,
            dropout_key=self.key if dropout else None,
            jit_blocks=True,
        )
        return at_positions(features, self.positions)

    def mean(self, values: jax.Array) -> jax.Array:
        """The mean of an array shaped like `labels`, over the positions that are scored."""
        return jnp.where(self.labels == IGNORED, 0, values).sum() / scored(self.labels)

    def cross_entropy(self, model: LanguageModel, features: jax.Array | None = None) -> jax.Array:
        """The usual loss. It never holds all the logits at once."""
        features = self.features(model) if features is None else features
        return summed_loss(model, features, self.labels) / scored(self.labels)


Objective = Callable[[LanguageModel, Microbatch], Any]


def cross_entropy(model: LanguageModel, batch: Microbatch) -> jax.Array:
    return batch.cross_entropy(model)


def scored(labels: jax.Array) -> jax.Array:
    return jnp.maximum((labels != IGNORED).sum(), 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Bound:
    arrays: list[Any]
    rebuild: Callable[[list[Any]], Objective] = dataclasses.field(metadata={"static": True})

    def __call__(self, model: LanguageModel, batch: Microbatch) -> Any:
        return self.rebuild(self.arrays)(model, batch)


def as_pytree(objective: Objective) -> Objective:
    """Any arrays in it reach the step as arguments. Its other leaves stay as they are."""
    if not callable(objective):
        raise UserError(f"the objective must be a function of (model, batch), not {objective!r}")
    leaves, tree = jax.tree.flatten(objective)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, _ARRAYS)]

    def rebuild(arrays: list[Any]) -> Objective:
        given = dict(zip(places, arrays, strict=True))
        return jax.tree.unflatten(tree, [given.get(i, leaf) for i, leaf in enumerate(leaves)])

    return _Bound([leaves[i] for i in places], rebuild)


def loss_and_figures(result: Any) -> tuple[jax.Array, Figures]:
    """An objective's result, checked."""
    loss, figures = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not (_is_number(loss) and isinstance(figures, dict)):
        raise UserError(
            "the objective must return one number, or that and a dict of single numbers; it gave "
            f"{jax.tree.map(np.shape, result)} in shapes. `batch.mean` averages over the labels"
        )
    check_figures(figures, "the objective")
    return jnp.float32(loss), {name: jnp.float32(x) for name, x in figures.items()}


def check_figures(figures: dict, source: str) -> None:
    for name, value in figures.items():
        if not isinstance(name, str) or name in RESERVED or name.startswith("eval_"):
            raise UserError(f"{source} may not call a figure {name!r}; give it another name")
        if not _is_number(value):
            raise UserError(f"{source} gave {name!r} to log, which is not a single number; drop it")


def _is_number(x: Any) -> bool:
    # Not `ArrayLike`: before Python 3.12, a `Union` does not know a tracer for an array.
    return isinstance(x, (jax.Array, np.ndarray, np.generic, int, float)) and not np.shape(x)
