"""The training loop. Everything that it does besides taking steps is a hook."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import optax

from based_jax.config.loading import Paths, as_config, with_paths
from based_jax.config.schema import Config
from based_jax.model.language_model import LanguageModel
from based_jax.runs import kernel_choices
from based_jax.runs.metrics import DIAGNOSTIC
from based_jax.runs.restoring import Diverged
from based_jax.runs.run_folder import RunFolder
from based_jax.system import hosts, preemption, runtime, storage
from based_jax.system.compiling import name_kernels
from based_jax.system.mesh import make_mesh
from based_jax.training import hooks as built_in
from based_jax.training import start
from based_jax.training.objectives import Objective
from based_jax.training.progress import Hook, Inputs, Job, Progress
from based_jax.training.step import Figures, Trainer, TrainState
from pallas_kernels.core.settings import record_uses
from pallas_kernels.errors import UserError

Step = Callable[[list[Inputs]], list[tuple[TrainState, Figures]]]
"""One update for each run that is still going."""


class Outcome(NamedTuple):
    """The model where training stopped, and what `based train` prints."""

    model: LanguageModel
    metrics: dict[str, Any]


def train(
    config: Config | str | os.PathLike,
    workdir: str | os.PathLike,
    *,
    model: LanguageModel | None = None,
    optimizer: optax.GradientTransformation | Callable[..., Any] | None = None,
    objective: Objective | None = None,
    callbacks: Sequence[built_in.Callback] = (),
    hooks: Sequence[Hook] = (),
    data: Paths = (),
    eval_data: Paths = (),
    profile_step: int | None = None,
) -> Outcome:
    """Trains to `train.steps`, from the newest checkpoint in `workdir` if there is one.

    Args:
        config: one from `load_config`, or a preset's name or a YAML file.
        model: the first weights, whose own config replaces the `model` section. It is not changed.
        optimizer: replaces the whole `optimizer` section, with its schedule, clipping and decay.
            A function from a rate to one, such as `optax.lion`, keeps the section's schedule.
        objective: `objective(model, batch)` gives the loss, or that and a dict of figures to log.
        callbacks: each is called as `callback(step, model, metrics)` at every logged step. It may
            return a dict of figures to log, or raise `StopIteration` to save and stop.
        hooks: each is called as `hook(progress)` after every step, before that step is saved.
        data, eval_data: paths, in place of the config's `data.train` and `data.eval`.
        profile_step: records a profile of three steps, from this one.
    """
    runtime.keep_freed_memory()
    asked = with_paths(as_config(config), train=data, eval=eval_data)
    callbacks = _functions(callbacks, "callbacks", "(step, model, metrics)")
    hooks = _functions(hooks, "hooks", "(progress)")
    folder = RunFolder(workdir)
    with jax.set_mesh(None), jax.enable_x64(False):
        config = start.settled_config(asked, folder, model)
        trainer = Trainer(config, make_mesh(config.mesh), optimizer, objective)
        opened = hosts.together(lambda: start.open_run_data(config, folder, model))
        job = Job(trainer, opened, folder, model, hooks, callbacks, profile_step)
        (progress,) = run([job])
        return outcome(progress)


def run(jobs: Sequence[Job], step: Step | None = None) -> list[Progress]:
    """Takes each job to its end, or until it is stopped. Every host must call it.

    There is one job, unless `step` updates several at once. A failure is left in its `Progress`.
    """
    trainer = jobs[0].trainer
    step = step or (lambda inputs: [trainer.step(*inputs[0])])
    with preemption.listening(), contextlib.ExitStack() as stack:
        runs = [start.begin(job, stack) for job in jobs]
        resumed = next((progress.job.folder for progress in runs if progress.saved_step), None)
        kernels = stack.enter_context(kernel_choices.following(resumed))
        hooks: dict[Progress, list[Hook]] = {}
        for progress in runs:
            saving = stack.enter_context(built_in.Saving(progress, kernels))
            logging = stack.enter_context(built_in.Logging(progress))
            profiling = stack.enter_context(built_in.Profiling(progress))
            hooks[progress] = [
                built_in.FiniteCheck(),
                logging.measure,
                built_in.users_hooks,
                saving.when_due,
                built_in.evaluation,
                built_in.callbacks,
                logging.write,
                profiling.after_step,
                built_in.agree_on_stopping,
                saving.before_stopping,
            ]
            built_in.catch_up(progress, saving, logging)

        is_first_step = True
        while going := [progress for progress in runs if progress.is_going]:
            inputs = [progress.next_inputs() for progress in going]
            # Queued before the step, so that reading it leaves the devices with work to do.
            vote = hosts.vote(any(progress.must_stop for progress in going))
            with jax.set_mesh(trainer.mesh), record_uses() as uses:
                outputs = step(inputs)
            if is_first_step:
                name_kernels(uses)
                is_first_step = False

            for progress, (state, figures) in zip(going, outputs, strict=True):
                progress.advance(state, figures, stopping=bool(vote))
                try:
                    for hook in hooks[progress]:
                        hook(progress)
                except Diverged as error:
                    progress.failure = error
                    progress.stopping = True
    return runs


def outcome(progress: Progress) -> Outcome:
    """Raises what went wrong on any host, now that the weights are saved."""
    hosts.raise_on_all(progress.explained_failure())
    folder = progress.job.folder
    last = {key: x for key, x in progress.last_row.items() if not DIAGNOSTIC.fullmatch(key)}
    report = storage.finite(last) | {
        "step": progress.step,
        "finished": progress.finished,
    }
    if not progress.finished:
        preemption.note_stop()
    elif progress.config.train.stop_gain:
        report["ended"] = progress.ending.why
    if progress.finished and progress.step < progress.config.train.steps:
        hosts.on_first(lambda: folder.record_early_end(progress.step))
    report |= progress.job.data.counts
    report |= {"workdir": str(folder.path), "plot": str(folder.path / built_in.PLOT)}
    if warning := start.warn_if_not_causal(progress.job):
        report["warning"] = warning
    return Outcome(progress.with_origin(progress.scored_model()), report)


def _functions(given: Any, name: str, arguments: str) -> list[Any]:
    if callable(given) or not all(map(callable, functions := list(given))):
        raise UserError(f"{name} must be a list of functions of {arguments}")
    return functions
