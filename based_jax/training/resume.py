"""Where a sitting begins: at the newest checkpoint, other weights, or nothing."""

import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from based_jax import hosts
from based_jax.loading import load
from based_jax.model.weights import weights_of
from based_jax.run import checkpoints
from based_jax.run.folder import RunFolder
from based_jax.training.schedule import Schedule
from based_jax.training.step import Trainer, TrainState
from pallas_kernels.errors import UserError


class Position(NamedTuple):
    step: int
    state: TrainState
    schedule: Schedule


def stored_form(state: TrainState, schedule: Schedule) -> tuple[checkpoints.Arrays, dict[str, Any]]:
    """A checkpoint's items and notes. Plain dicts, to keep libraries' classes out of the format."""
    arrays: Any = {
        "weights": state.weights,
        "mean": state.adam.mu,
        "variance": state.adam.nu,
        "counters": {"adam": state.adam.count, "failures": state.failures},
    }
    return arrays, {"schedule": schedule._asdict()}


def starting_point(trainer: Trainer, run: RunFolder) -> Position:
    settings = trainer.config.train
    schedule = Schedule.of(trainer.config.optimizer, settings.steps)
    abstract, _ = stored_form(trainer.abstract_state(), schedule)
    restored = checkpoints.restore_newest(run.checkpoints, abstract)
    if restored is None:
        weights = None
        if settings.init_from is not None:
            weights = weights_of(load(settings.init_from, mesh=trainer.mesh))
            for name in weights.keys() & {"embedding", "head"}:
                weights[name] = _with_rows(weights[name], trainer.config.model.vocab_size)
            trainer.blueprint.check(weights, f"train.init_from ({settings.init_from})")
        return Position(0, trainer.initial_state(weights), schedule)

    step, arrays, notes = restored
    if step > settings.steps:
        raise UserError(f"{run.path} is already at step {step}; raise train.steps to go on")
    hosts.on_first(lambda: checkpoints.set_aside(run.checkpoints, after=step))
    if hosts.is_first():
        print(f"Resuming from step {step}.", file=sys.stderr)
    adam = optax.ScaleByAdamState(arrays["counters"]["adam"], arrays["mean"], arrays["variance"])
    state = TrainState(arrays["weights"], adam, arrays["counters"]["failures"], trainer.seed)
    return Position(step, state, Schedule(**notes["schedule"]).ending_at(settings.steps, step))


def _with_rows(table: jax.Array, count: int) -> jax.Array:
    """A larger vocabulary's new rows, as for classes, start at the mean of the others."""
    if count <= len(table):
        return table
    return jnp.concatenate([table, jnp.tile(table.mean(axis=0), (count - len(table), 1))])
