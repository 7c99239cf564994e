"""A sitting: one stretch of a run, from claiming its folder to its report."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import optax

from based_jax.checkpoints import loading
from based_jax.checkpoints.run_folder import RunFolder
from based_jax.checkpoints.saver import Saver
from based_jax.config.loading import Paths, as_config, with_paths
from based_jax.config.schema import Config
from based_jax.data.protocol import TrainingData
from based_jax.data.training_data import open_data
from based_jax.model.language_model import LanguageModel
from based_jax.model.weights import Blueprint
from based_jax.system import hosts, preemption, terminal
from based_jax.system.locking import sole_writer
from based_jax.system.mesh import make_mesh
from based_jax.training import own_code, resume, run_tokenizer
from based_jax.training.metrics import MetricsLog, Profile
from based_jax.training.objectives import Objective
from based_jax.training.progress import Callback, Progress
from based_jax.training.step import Trainer
from based_jax.training.wandb_log import require_wandb
from pallas_kernels.errors import UserError


class Outcome(NamedTuple):
    """The model where a sitting ended, and what `based train` prints."""

    model: LanguageModel
    metrics: dict[str, Any]


def train(
    config: Config | str | os.PathLike,
    workdir: str | os.PathLike,
    *,
    model: LanguageModel | None = None,
    optimizer: optax.GradientTransformation | None = None,
    objective: Objective | None = None,
    callbacks: Sequence[Callback] = (),
    data: Paths = (),
    eval_data: Paths = (),
    profile_step: int | None = None,
) -> Outcome:
    """Trains to `train.steps`, from the newest checkpoint in `workdir` if there is one.

    Args:
        config: one from `load_config`, or a preset's name or a YAML file.
        model: the first weights, whose own config replaces the `model` section. It is not changed.
        optimizer: replaces the whole `optimizer` section, with its rate, clipping and decay.
        objective: `objective(model, batch)` gives the loss, or that and a dict of figures to log.
        callbacks: each is called as `callback(step, model, metrics)` at every logged step. It may
            return a dict of figures to log, or raise `StopIteration` to save and stop.
        data, eval_data: paths, in place of the config's `data.train` and `data.eval`.
        profile_step: records a profile of three steps, from this one.
    """
    config = with_paths(as_config(config), train=data, eval=eval_data)
    if model is not None:
        config = dataclasses.replace(config, model=Blueprint.of(model).config)
        if config.train.branch_from is not None:
            raise UserError("a branch has first weights already; drop train.branch_from or model=")
    if callable(callbacks) or not all(map(callable, callbacks := list(callbacks))):
        raise UserError("callbacks must be a list of functions of (step, model, metrics)")
    with jax.set_mesh(None), jax.enable_x64(False):
        trainer = Trainer(config, make_mesh(config.mesh), optimizer, objective)
        run = RunFolder(workdir)
        opened = hosts.together(lambda: open_data(run_tokenizer.as_begun(config, run)))
        return sitting(trainer, opened, run, profile_step, model, callbacks)


def sitting(
    trainer: Trainer,
    data: TrainingData,
    run: RunFolder,
    profile_step: int | None = None,
    model: LanguageModel | None = None,
    callbacks: Sequence[Callback] = (),
) -> Outcome:
    """One stretch of a run, which ends when the run does or at a preemption."""
    config, settings = trainer.config, trainer.config.train
    if settings.wandb_project is not None:
        hosts.on_first(require_wandb)
    if (warning := trainer.warning(data)) and hosts.is_first():
        terminal.warn(warning)
    objective: Any = trainer.live_objective()
    fingerprints, own = data.fingerprints, own_code.digests(trainer)
    if config.distill is not None:
        hosts.together(lambda: objective.check_reads(config, data.tokenizer))
        fingerprints = fingerprints | {"teacher": objective.fingerprint()}
    origin = settings.branch_from or settings.init_from
    origin = origin if model is None else loading.origin_of(model).source
    with preemption.listening(), contextlib.ExitStack() as stack:

        def claim() -> None:
            run.path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(sole_writer(run.path))
            run.check_continues(config, fingerprints, own)

        hosts.on_first(claim)
        start = resume.starting_point(trainer, run, objective, model)
        tokenizer = hosts.on_first(lambda: run_tokenizer.to_keep(data, run, origin))
        hosts.on_first(lambda: run.record(config, tokenizer, fingerprints, own))
        log = hosts.together(lambda: MetricsLog(run.path, start.step, config))
        stack.callback(log.close)
        saver = Saver(run.checkpoints, settings.keep_checkpoints)
        progress = Progress(trainer, data, start, log, saver, callbacks)
        with contextlib.closing(Profile(run.path, profile_step)) as profile:
            progress.advance(profile)
    report = log.last
    if progress.scores is not None:
        report = {k: x for k, x in report.items() if not k.startswith("eval_")} | progress.scores
    report = report | {"step": progress.step, "finished": progress.finished()}
    if not report["finished"]:
        preemption.note_stop()
    stored = loading.remembered(loading.of_run(trainer.model(progress.state), config, run.path))
    report |= {"workdir": str(run.path), "plot": str(log.plot_path)}
    if warning and hosts.is_first():
        terminal.warn(warning)
    return Outcome(stored.model, report | ({"warning": warning} if warning else {}))
