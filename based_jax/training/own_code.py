"""Digests of a user's optimiser, objective and mixers, by which a run sees them change.

Each is of a traced program, which holds every setting as a constant. So it ignores comments and
names, and can be compared only with one traced in the same circumstances.
"""

import hashlib
import importlib.metadata
import re
from collections.abc import Callable
from typing import Any

import jax
import optax

from based_jax.checkpoints.checksums import checksums
from based_jax.checkpoints.run_folder import Own
from based_jax.data.protocol import TrainingData
from based_jax.mixers.base import is_built_in
from based_jax.model.weights import key_bits
from based_jax.training import objectives
from based_jax.training.optimizers import Moment
from based_jax.training.step import Trainer

_TRACE = jax.make_user_context()


def digests(trainer: Trainer, data: TrainingData, objective: Any) -> Own:
    config, shapes = trainer.config, trainer.adapted.shapes

    def update(weights: Any, loss: jax.Array) -> Any:
        now, state = Moment(0, 0.0, loss, loss, True), trainer.optimizer.init(weights)
        return trainer.optimizer.apply(weights, weights, state, now, optax.tree.sum)

    def loss(objective: Any, weights: Any, row: Any) -> Any:
        rows = config.train.batch_size // config.train.microbatches
        batch = jax.tree.map(lambda x: x.repeat(rows, axis=0), row)
        part = objectives.Microbatch(**batch._asdict(), key=jax.random.key(0))
        return objective(trainer.adapted.build(weights), part)

    def of_loss(objective: Any) -> list[str]:
        with jax.set_mesh(None), jax.sharding.use_abstract_mesh(trainer.mesh.abstract_mesh):
            program, constants = _traced(loss, objective, shapes, data.batch(0, [0]))
        setting = trainer.mesh.abstract_mesh, config.train.microbatches, config.model
        return _digest(setting, program, constants + jax.tree.leaves(objective))

    found = {}
    if trainer.own["optimizer"] is not None:
        weights = {name: shapes[name] for name in trainer.trained}
        with jax.set_mesh(None):
            found["optimizer"] = _digest((), *_traced(update, weights, 0.0))
    if trainer.own["objective"] is not None:
        found["objective"] = of_loss(objective)
    if not all(is_built_in(config.model.mixers[name]) for name in config.model.layer_names):
        found["mixer"] = of_loss(objectives.as_pytree(objectives.cross_entropy))
    return found


def _traced(function: Callable[..., Any], *args: Any) -> tuple[str, list[Any]]:
    # A new context misses JAX's cached traces, which differ with what this process ran before.
    with _TRACE(object()):
        closed = jax.make_jaxpr(function)(*args)
    return str(closed), list(closed.consts)


def _digest(setting: Any, program: str, arrays: list[Any]) -> list[str]:
    """That of the circumstances, and that of the program with its arrays."""
    versions = [importlib.metadata.version(name) for name in ("jax", "flax", "optax")]
    sums = [checksums({"": {"": key_bits(x)}})[0] for x in arrays]
    texts = repr((versions, setting)), re.sub("0x[0-9a-f]+", "", f"{program} {sums}")
    return [hashlib.sha256(text.encode()).hexdigest()[:16] for text in texts]
