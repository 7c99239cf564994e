"""A sitting: one stretch of a run, from claiming its folder to its report."""

import contextlib
import os
from typing import Any, NamedTuple

from based_jax.checkpoints.run_folder import RunFolder
from based_jax.checkpoints.saver import Saver
from based_jax.config.schema import Config
from based_jax.data.protocol import TrainingData
from based_jax.data.training_data import open_data
from based_jax.model.language_model import LanguageModel
from based_jax.system import hosts, preemption
from based_jax.system.locking import sole_writer
from based_jax.system.mesh import make_mesh
from based_jax.training import resume, run_tokenizer
from based_jax.training.metrics import MetricsLog, Profile
from based_jax.training.progress import Progress
from based_jax.training.step import Trainer


class Outcome(NamedTuple):
    """The weights where a sitting ended, and its last row of metrics with the run's paths."""

    model: LanguageModel
    report: dict[str, Any]


def train(
    config: Config, workdir: str | os.PathLike, *, profile_step: int | None = None
) -> dict[str, Any]:
    """Trains to `config.train.steps`, from the newest checkpoint in `workdir` if there is one.

    Returns the last row of metrics, whether the run finished, and the paths of it and its plot.
    """
    trainer, run = Trainer(config, make_mesh(config.mesh)), RunFolder(workdir)
    data = hosts.together(lambda: open_data(run_tokenizer.as_begun(config, run)))
    return sitting(trainer, data, run, profile_step).report


def sitting(
    trainer: Trainer, data: TrainingData, run: RunFolder, profile_step: int | None = None
) -> Outcome:
    """One stretch of a run, which ends when the run does or at a preemption."""
    config = trainer.config
    with preemption.listening(), contextlib.ExitStack() as stack:

        def claim() -> None:
            run.path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(sole_writer(run.path))
            run.check_continues(config, data.fingerprints)

        hosts.on_first(claim)
        start = resume.starting_point(trainer, run)
        tokenizer = hosts.on_first(lambda: run_tokenizer.to_keep(config, data, run))
        hosts.on_first(lambda: run.record(config, tokenizer, data.fingerprints))
        log = hosts.together(lambda: MetricsLog(run.path, start.step))
        stack.callback(log.close)
        saver = Saver(run.checkpoints, config.train.keep_checkpoints)
        progress = Progress(trainer, data, start, log, saver)
        with contextlib.closing(Profile(run.path, profile_step)) as profile:
            progress.advance(profile)
    report = log.last
    if progress.scores is not None:
        report = {k: x for k, x in report.items() if not k.startswith("eval_")} | progress.scores
    report = report | {"step": progress.step, "finished": progress.finished()}
    if not report["finished"]:
        preemption.note_stop()
    paths = {"workdir": str(run.path), "plot": str(log.plot_path)}
    return Outcome(trainer.blueprint.build(progress.state.weights), report | paths)
