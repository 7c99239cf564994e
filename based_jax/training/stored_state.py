"""A training state as a checkpoint's items, and back."""

from typing import Any

import jax

from based_jax.checkpoints import restoring
from based_jax.checkpoints.checksums import Arrays
from based_jax.checkpoints.restoring import Restored
from based_jax.training.step import Trainer, TrainState

Notes = dict[str, Any]


def items_of(trainer: Trainer, state: TrainState) -> Arrays:
    counters = {"adam": state.updates, "failures": state.failures}
    return {
        "weights": state.weights,
        **trainer.optimizer.items(state.optimizer),
        "counters": counters,
    }


def abstract_items(trainer: Trainer) -> Arrays:
    whole = trainer.shardings.updates
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding or whole),
        items_of(trainer, trainer.abstract_state()),
    )


def readable(wanted: Arrays, notes: Notes) -> Arrays:
    """The items of `wanted` that a checkpoint holds, each with the arrays that it has there.

    Moments may be there for weights that are no longer trained: a branch may freeze them, and
    the first release kept moments for every variable.
    """
    weights, found = wanted["weights"], {}
    for item, arrays in wanted.items():
        names = notes["checksums"].get(item, {})
        there = {name: arrays.get(name, weights.get(name)) for name in names}
        if not names or None in there.values() or (item != "weights" and arrays.keys() - names):
            continue
        if "layout" not in notes or notes["layout"][item] == restoring.layout({item: there})[item]:
            found[item] = there
    return found


def state_from(trainer: Trainer, restored: Restored, objective: Any) -> TrainState:
    arrays, like = restored.arrays, trainer.abstract_state()
    moments = trainer.optimizer.from_items(arrays, like.optimizer)
    updates, failures = (arrays["counters"][name] for name in ("adam", "failures"))
    return TrainState(arrays["weights"], moments, updates, failures, trainer.seed, objective)
