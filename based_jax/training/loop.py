"""A sitting: one stretch of a run, from claiming its folder to its report."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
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
from based_jax.system import hosts, hub, preemption, storage, terminal
from based_jax.system.locking import sole_writer
from based_jax.system.mesh import make_mesh
from based_jax.training import own_code, resume, run_tokenizer, stopping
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
        config = _around(model, config)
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
    leader: stopping.Curve = (),
) -> Outcome:
    """One stretch of a run, which ends when the run does or at a preemption."""
    config, settings = trainer.config, trainer.config.train
    stopping.check(config, data)
    if settings.wandb_project is not None:
        hosts.on_first(require_wandb)
    if (warning := trainer.warning(data)) and hosts.is_first():
        terminal.warn(warning)
    objective: Any = trainer.live_objective()
    fingerprints, own = data.fingerprints, own_code.digests(trainer, data, objective)
    if config.distill is not None:
        hosts.together(lambda: objective.check_reads(config, data.tokenizer))
        fingerprints = fingerprints | {"teacher": objective.fingerprint()}
    origin = settings.branch_from or settings.init_from
    origin = origin if model is None else _still_at(loading.origin_of(model).source)
    with preemption.listening(), contextlib.ExitStack() as stack:

        def claim() -> None:
            run.path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(sole_writer(run.path))
            run.check_continues(config, fingerprints, own)

        hosts.on_first(claim)
        start = resume.starting_point(trainer, run, objective, model)
        hosts.on_first(lambda: run_tokenizer.check_first_weights(config, data, run, origin))
        tokenizer = hosts.together(lambda: run_tokenizer.to_keep(data, run, origin))
        hosts.on_first(lambda: run.record(config, tokenizer, fingerprints, own))
        log = hosts.together(lambda: MetricsLog(run.path, start.step, config))
        stack.callback(log.close)
        saver = Saver(run.checkpoints, settings.keep_checkpoints)

        def ours(model: LanguageModel) -> LanguageModel:
            stored = loading.of_run(model, config, run.path)._replace(tokenizer=lambda: tokenizer)
            return loading.remembered(stored).model

        calls = [functools.partial(_call, callback, ours) for callback in callbacks]
        progress = Progress(trainer, data, start, log, saver, calls, leader)
        with contextlib.closing(Profile(run.path, profile_step)) as profile:
            progress.advance(profile)
    report = log.last
    if progress.scores is not None:
        report = {k: x for k, x in report.items() if not k.startswith("eval_")} | progress.scores
    report = report | {"step": progress.step, "finished": progress.finished()}
    if not report["finished"]:
        preemption.note_stop()
    elif settings.stop_gain:
        report["ended"] = progress.ending.why
    report |= {"workdir": str(run.path), "plot": str(log.plot_path)}
    if warning and hosts.is_first():
        terminal.warn(warning)
    return Outcome(
        ours(trainer.model(progress.state)), report | ({"warning": warning} if warning else {})
    )


def _around(model: LanguageModel, config: Config) -> Config:
    own, asked = Blueprint.of(model).config, config.model
    if config.train.branch_from is not None:
        raise UserError("a branch has first weights already; drop train.branch_from or model=")
    unread = [
        f"model.{key}"
        for key in ("dropout", "embedding_dropout", "dtype")
        if getattr(asked, key) not in (getattr(own, key), getattr(type(asked), key))
    ]
    if unread := unread + ["train.init_from"] * (config.train.init_from is not None):
        terminal.warn(f"the model is trained as it was given, and not by {', '.join(unread)}.")
    return dataclasses.replace(config, model=own)


def _still_at(source: str | None) -> str | None:
    """A model in memory outlives the folder that it came from."""
    return (
        source if source and (hub.is_hub_id(source) or storage.resolve(source).is_dir()) else None
    )


def _call(callback: Callback, ours: Callable, step: int, model: LanguageModel, row: dict) -> Any:
    """Each gets a copy, which it may keep or change, and which knows the run's tokenizer."""
    return callback(step, ours(jax.tree.map(jax.numpy.copy, model)), row)
