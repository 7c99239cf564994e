"""Where a sitting begins: at the newest checkpoint, other weights, or nothing."""

import math
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from based_jax.checkpoints import restoring
from based_jax.checkpoints.loading import load
from based_jax.checkpoints.run_folder import RunFolder
from based_jax.model.weights import weights_of
from based_jax.system import hosts, memory, storage
from based_jax.training.schedule import Schedule
from based_jax.training.step import Trainer, TrainState
from pallas_kernels.errors import UserError


class Position(NamedTuple):
    """`row` is the step's row of metrics if it has one, which is logged only after the save."""

    step: int
    state: TrainState
    schedule: Schedule
    row: dict[str, Any]


def stored_form(
    state: TrainState, schedule: Schedule, row: dict[str, Any]
) -> tuple[restoring.Arrays, dict[str, Any]]:
    """A checkpoint's items and notes. Plain dicts, to keep libraries' classes out of the format."""
    counters = {"adam": state.updates, "failures": state.failures}
    arrays = {"weights": state.weights, **state.optimizer, "counters": counters}
    return arrays, {"schedule": schedule._asdict(), "row": storage.finite(row)}


def starting_point(trainer: Trainer, run: RunFolder) -> Position:
    settings = trainer.config.train
    schedule = Schedule.of(trainer.config.optimizer, settings.steps)
    abstract, _ = stored_form(trainer.abstract_state(), schedule, {})
    _check_memory(abstract)
    restored = restoring.restore_newest(run.checkpoints, abstract)
    if restored is None:
        weights = None
        if settings.init_from is not None:
            weights = weights_of(load(settings.init_from, mesh=trainer.mesh))
            for name in weights.keys() & {"embedding", "head"}:
                weights[name] = _with_rows(weights[name], trainer.config.model.vocab_size)
            trainer.blueprint.check(weights, f"train.init_from ({settings.init_from})")
        return Position(0, trainer.initial_state(weights), schedule, {})

    step, arrays, notes = restored
    if step > settings.steps:
        raise UserError(f"{run.path} is already at step {step}; raise train.steps to go on")
    stored = Schedule(**notes["schedule"])
    _check_same_rates(stored, schedule, run)
    hosts.on_first(lambda: restoring.set_aside(run.checkpoints, after=step))
    if hosts.is_first():
        print(f"Resuming from step {step}.", file=sys.stderr)
    weights, counters = arrays.pop("weights"), arrays.pop("counters")
    state = TrainState(weights, arrays, counters["adam"], counters["failures"], trainer.seed)
    return Position(step, state, stored.ending_at(settings.steps, step), notes.get("row", {}))


def _check_memory(arrays: restoring.Arrays) -> None:
    shards = (math.prod(x.sharding.shard_shape(x.shape)) for x in jax.tree.leaves(arrays))
    mend = "use a smaller model, or more devices with mesh.fsdp"
    memory.check_fits(4 * sum(shards), "the weights and Adam's moments", mend)


def _check_same_rates(stored: Schedule, wanted: Schedule, run: RunFolder) -> None:
    """A run from the first release has no record of its config but the one that users edit."""
    for key in "peak", "initial", "final", "hold":
        if (was := getattr(stored, key)) != (now := getattr(wanted, key)):
            raise UserError(
                f"cannot resume {run.path}: its checkpoint's schedule has {key} {was}, and the "
                f"config {now}; undo any edit of config.yaml, or use a new --workdir"
            )


def _with_rows(table: jax.Array, count: int) -> jax.Array:
    """A larger vocabulary's new rows, as for classes, start at the mean of the others."""
    if count <= len(table):
        return table
    return jnp.concatenate([table, jnp.tile(table.mean(axis=0), (count - len(table), 1))])
