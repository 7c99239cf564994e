"""Where a sitting begins: at the newest checkpoint, another run's, other weights, or nothing."""

import functools
import math
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from based_jax.checkpoints import restoring
from based_jax.checkpoints.damage import Damaged
from based_jax.checkpoints.loading import load
from based_jax.checkpoints.run_folder import MANIFEST, RunFolder
from based_jax.model.language_model import LanguageModel
from based_jax.model.weights import Blueprint, Weights, weights_of
from based_jax.system import hosts, memory, terminal
from based_jax.training import stored_state
from based_jax.training.schedule import Schedule
from based_jax.training.step import Trainer, TrainState
from pallas_kernels.errors import UserError


class Position(NamedTuple):
    """`row` is the step's row of metrics if it has one, which is logged only after the save."""

    step: int
    state: TrainState
    schedule: Schedule
    row: dict[str, Any]
    is_branch: bool = False


def starting_point(
    trainer: Trainer, run: RunFolder, objective: Any, model: LanguageModel | None = None
) -> Position:
    settings = trainer.config.train
    schedule = Schedule.of(trainer.config.optimizer, settings.steps)
    wanted = stored_state.abstract_items(trainer)
    _check_memory([wanted, objective])
    reading = functools.partial(stored_state.readable, wanted)
    restored = restoring.restore_newest(run.checkpoints, reading)
    if restored is None and settings.branch_from is not None:
        return _branch(trainer, RunFolder(settings.branch_from), objective, schedule)
    if restored is None:
        state = trainer.initial_state(_first_weights(trainer, model), objective)
        return Position(0, state, schedule, {})

    step, arrays, notes = restored
    if arrays.get("weights", {}).keys() != wanted["weights"].keys():
        raise UserError(
            f"cannot resume {run.path}: its weights are not those of this model; undo any edit of "
            "config.yaml or of your mixer, or use a new --workdir"
        )
    if arrays.keys() != notes["checksums"].keys() or arrays.keys() != wanted.keys():
        raise UserError(
            f"cannot resume {run.path}: its optimiser's state is not of this optimiser's form; "
            "give the one that it was begun with, or use a new folder"
        )
    if step > settings.steps:
        raise UserError(f"{run.path} is already at step {step}; raise train.steps to go on")
    stored = Schedule(**notes["schedule"])
    _check_same_rates(stored, schedule, run)
    if stored.linear and stored.end != schedule.end and step > stored.start:
        terminal.warn(
            f"the rate began to fall at step {stored.start}, and will not rise again; to train on "
            "at the peak, branch from a checkpoint no later than that."
        )
    hosts.on_first(lambda: restoring.set_aside(run.checkpoints, after=step))
    if hosts.is_first():
        print(f"Resuming from step {step}.", file=sys.stderr)
    state = stored_state.state_from(trainer, restored, objective)
    return Position(step, state, stored.ending_as(schedule, step), notes.get("row", {}))


def _first_weights(trainer: Trainer, model: LanguageModel | None) -> Weights | None:
    source = trainer.config.train.init_from
    if model is not None:  # Copied, since a step uses up its weights.
        return jax.tree.map(jnp.copy, trainer.blueprint.placed(weights_of(model), trainer.mesh))
    if source is None:
        if trainer.config.lora is not None:
            terminal.warn_once("lora adapts random weights here; give train.init_from.")
        return None
    weights = weights_of(load(source, mesh=trainer.mesh))
    for name in weights.keys() & {"embedding", "head"}:
        weights[name] = _with_rows(weights[name], trainer.config.model.vocab_size)
    trainer.blueprint.check(weights, f"train.init_from ({source})")
    return weights


def _branch(trainer: Trainer, parent: RunFolder, objective: Any, schedule: Schedule) -> Position:
    config, settings = trainer.config, trainer.config.train
    name = f"train.branch_from ({parent.path})"
    if not (parent.path / MANIFEST).exists():
        raise UserError(f"{name} is not a run; for other weights, use train.init_from")
    before = hosts.together(parent.read_config)
    if before.lora not in (None, config.lora):
        raise UserError(f"{name} has other adapters; keep its `lora`, or use train.init_from")
    trainer.blueprint.check(Blueprint(before.model).shapes, name)
    steps = hosts.from_first(lambda: restoring.saved_steps(parent.checkpoints))
    step = settings.branch_step or max(steps, default=0)
    if step not in steps:
        raise UserError(
            f"{name} has no checkpoint {settings.branch_step or 'yet'}; it has {steps[-100:]}, and "
            "keeps more with a larger train.keep_checkpoints"
        )
    if step >= settings.steps:
        raise UserError(f"the branch starts at step {step}, so train.steps must be above that")

    wanted = stored_state.abstract_items(trainer)
    if not settings.branch_optimizer:
        wanted = {"weights": wanted["weights"]}
    try:
        reading = functools.partial(stored_state.readable, wanted)
        restored = restoring.restore(parent.checkpoints, step, reading)
    except Damaged as error:
        raise UserError(f"checkpoint {step} of {name} is damaged ({error}); use another") from None
    if restored.arrays.keys() != wanted.keys() or (
        settings.branch_optimizer and wanted.keys() != restored.notes["checksums"].keys()
    ):
        raise UserError(
            f"{name} has no optimiser state of the form that this run needs; set "
            "train.branch_optimizer=false to start with a fresh one"
        )
    if settings.branch_optimizer:
        state = stored_state.state_from(trainer, restored, objective)
    else:
        state = trainer.initial_state(restored.arrays["weights"], objective)
    if hosts.together(lambda: parent.has_own("objective")) and trainer.own["objective"] is None:
        terminal.warn(f"{parent.path} had an objective of its own, which this branch does not.")
    if hosts.is_first():
        print(f"Branching from step {step}.", file=sys.stderr)
    return Position(step, state, schedule.branched_at(step), {}, is_branch=True)


def _check_memory(arrays: Any) -> None:
    leaves = jax.tree.leaves(arrays)
    size = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
    mend = "use a smaller model, or more devices with mesh.fsdp"
    memory.check_fits(size, "the weights and the optimiser's state", mend)


def _check_same_rates(stored: Schedule, wanted: Schedule, run: RunFolder) -> None:
    """A run from the first release has no record of its config but the one that users edit."""
    for key in "peak", "initial", "final", "hold", "linear":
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
