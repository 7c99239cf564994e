"""A view inside a step: each layer's sizes, what it sows, and the first that is not finite.

It is a program of its own, which takes the step again and keeps only figures. So the real step,
and with it every weight, is the same whether or not anyone looks.
"""

import collections
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from based_jax.data.batches import Batch
from based_jax.model.config import ModelConfig
from based_jax.model.weights import Weights
from based_jax.training.objectives import Figures

if TYPE_CHECKING:
    from based_jax.training.step import Trainer, TrainState


def observe(trainer: "Trainer", state: "TrainState", batch: Batch, rate: Any) -> Figures:
    """Sizes are roots of mean squares, under names such as `blocks.2.gradient`."""
    measured = trainer.measure(state, batch, watched=True)
    after, _ = trainer.apply(state, batch, rate, measured)
    figures = measured.seen | {"loss": measured.loss}
    weights = {name: state.weights[name] for name in trainer.trained}
    updates = {name: after.weights[name] - old for name, old in weights.items()}
    for what, arrays in ("weight", weights), ("gradient", measured.gradient), ("update", updates):
        figures |= {f"{part}.{what}": _size(own) for part, own in _by_part(arrays).items()}
    return figures | _state_sizes(trainer, state.weights, batch)


def first_fault(figures: dict[str, float], model: ModelConfig) -> str | None:
    """Where a step first stopped being finite: on the way forward, or else on the way back."""
    layers = {f"blocks.{i}": f"layer {i} ({name})" for i, name in enumerate(model.layer_names)}
    parts = {
        "embedding": "the embedding",
        **layers,
        "final_norm": "the last norm",
        "head": "the head",
    }
    wrong = {name for name, value in figures.items() if not math.isfinite(value)}
    for part, words in parts.items():
        if f"{part}.activation" in wrong:
            return f"The first output that is not finite is that of {words}"
    if sown := min((name for name in wrong if name.endswith(".sown_loss")), default=None):
        return f"The loss that {parts[sown.removesuffix('.sown_loss')]} sows is not finite"
    if "loss" in wrong:
        return "Every layer's output is finite, so the cause is in the head or the objective"
    for part, words in reversed(parts.items()):
        if f"{part}.gradient" in wrong:
            return (
                f"The loss is finite, and going back, the first gradient that is not is in {words}"
            )
    return None


def _state_sizes(trainer: "Trainer", weights: Weights, batch: Batch) -> Figures:
    """Of what each layer would carry on from one microbatch."""
    batch = jax.tree.map(lambda x: x[:: trainer.config.train.microbatches], batch)
    model = trainer.adapted.build(weights)
    try:
        empty = model.init_state(*batch.tokens.shape)
        _, state = model.hidden(
            batch.tokens, state=empty, segment_ids=batch.segment_ids, jit_blocks=True
        )
    except NotImplementedError:  # A mixer can train before it has a state.
        return {}
    assert state is not None
    sizes = {}
    for index, layer in enumerate(state.layers):
        if floats := [x for x in jax.tree.leaves(layer) if jnp.issubdtype(x.dtype, jnp.inexact)]:
            sizes[f"blocks.{index}.state"] = _size(floats)
    return sizes


def _by_part(arrays: Weights) -> dict[str, list[jax.Array]]:
    parts = collections.defaultdict(list)
    for name, array in arrays.items():
        parts[".".join(name.split(".")[: 1 + name.startswith("blocks.")])].append(array)
    return parts


def _size(arrays: Iterable[jax.Array]) -> jax.Array:
    total = sum(jnp.square(jnp.float32(abs(x))).sum() for x in arrays)
    return jnp.sqrt(total / float(max(sum(x.size for x in arrays), 1)))
