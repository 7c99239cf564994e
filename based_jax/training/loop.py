"""The training loop."""

import contextlib
import os
import sys
from typing import Any, NamedTuple

import jax
from tqdm import tqdm

from based_jax import hosts
from based_jax.config.schema import Config, TrainConfig
from based_jax.data.batches import read_ahead
from based_jax.data.training_data import TrainingData, open_data
from based_jax.evaluation.held_out import held_out_scores
from based_jax.locking import sole_writer
from based_jax.mesh import BatchLayout, make_mesh
from based_jax.model.language_model import LanguageModel
from based_jax.run import checkpoints
from based_jax.run.folder import RunFolder
from based_jax.training import resume
from based_jax.training.metrics import MetricsLog, Profile, Speedometer
from based_jax.training.step import Trainer, TrainState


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
    trainer = Trainer(config, make_mesh(config.mesh))
    return sitting(trainer, open_data(config), RunFolder(workdir), profile_step).report


def sitting(
    trainer: Trainer, data: TrainingData, run: RunFolder, profile_step: int | None = None
) -> Outcome:
    """One stretch of a run, which ends when the run does or at a preemption."""
    config = trainer.config
    with contextlib.ExitStack() as stack:

        def claim() -> None:
            run.path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(sole_writer(run.path))
            run.check_continues(config, data.fingerprints)

        hosts.on_first(claim)
        start = resume.starting_point(trainer, run)
        hosts.on_first(lambda: run.record(config, data.tokenizer, data.fingerprints))
        log = stack.enter_context(contextlib.closing(MetricsLog(run.path, start.step)))
        saver = checkpoints.Saver(run.checkpoints, config.train.keep_checkpoints)
        stack.callback(saver.close)
        profile = stack.enter_context(contextlib.closing(Profile(run.path, profile_step)))
        step, state = start.step, start.state
        if not hosts.on_any(good_enough(log.last, config.train)):
            step, state = _advance(trainer, data, start, log, saver, profile)
        log.plot()
    finished = hosts.on_any(step == config.train.steps or good_enough(log.last, config.train))
    paths = {"workdir": str(run.path), "plot": str(log.plot_path)}
    model, last = trainer.blueprint.build(state.weights), log.last
    if step == start.step:  # Nothing was trained, but the held-out data may have changed.
        last = {key: x for key, x in last.items() if not key.startswith("eval_")}
        last |= _validate(model, data, trainer)
    return Outcome(model, {**last, "step": step, "finished": finished, **paths})


def _validate(model: LanguageModel, data: TrainingData, trainer: Trainer) -> dict[str, Any]:
    scores = held_out_scores(model, data, "validation", trainer.mesh, trainer.config.train)
    return {f"eval_{key}": x for key, x in scores.items() if key != "sets"}


def evaluation_due(step: int, settings: TrainConfig) -> bool:
    return step == settings.steps or step % (settings.eval_every or settings.steps) == 0


def good_enough(row: dict[str, Any], settings: TrainConfig) -> bool:
    target = settings.stop_accuracy
    return target is not None and row.get("eval_accuracy", 0) > target


def _advance(
    trainer: Trainer,
    data: TrainingData,
    start: resume.Position,
    log: MetricsLog,
    saver: checkpoints.Saver,
    profile: Profile,
) -> tuple[int, TrainState]:
    """Steps until the end or a preemption."""
    settings, mesh = trainer.config.train, trainer.mesh
    step, state, schedule = start
    layout = BatchLayout(mesh, settings.batch_size)
    batches = read_ahead(lambda step: data.batch(step, layout.rows), range(step, settings.steps))
    speedometer, unread = Speedometer(trainer, data, step), None
    bar = tqdm(total=settings.steps, initial=step, mininterval=1, disable=not hosts.is_first())
    with bar, hosts.Preemption() as preemption:
        for step, batch in enumerate(batches, start.step + 1):
            profile.before(step, state)
            rate = schedule.rate(step - 1)
            with jax.set_mesh(mesh):
                state, results = trainer.step(state, layout.place(batch), rate)
            # A step behind, so that the devices always have the next one queued.
            if unread:
                _check_failures(*unread, settings.max_failures)
            unread = step, results

            last, preempted = step == settings.steps, preemption.reached(step)
            evaluate = evaluation_due(step, settings)
            if evaluate or step % settings.log_every == 0 or step == 1:
                row = {"step": step, **{key: value.item() for key, value in results.items()}}
                row |= {"learning_rate": rate, **speedometer.read(step)}
                if evaluate:
                    row |= _validate(trainer.blueprint.build(state.weights), data, trainer)
                    last |= good_enough(row, settings)
                saver.check()
                log.write(row)
                status = f"loss {row['loss']:.3f}, {row['tokens_per_second']:,.0f} tokens/s"
                bar.set_postfix_str(status, refresh=False)
                speedometer.restart(step)
            bar.update()

            due = last or preempted or step % settings.checkpoint_every == 0
            # Weights that give a non-finite loss must not push out a good checkpoint.
            if due and not results["failures"]:
                log.publish()
                saver.save(step, *resume.stored_form(state, schedule))
            elif last:
                _check_failures(step, results, limit=1)
            if last or preempted:
                break
    return step, state


def _check_failures(step: int, results: dict[str, jax.Array], limit: int) -> None:
    failures = int(results["failures"])
    if failures >= limit:
        raise checkpoints.Diverged(
            step,
            f"the loss or gradient was not finite for {failures} step(s) up to step {step}, and "
            "the weights were kept from it; start a run with a lower optimizer.learning_rate, "
            "from this one's last checkpoint with train.init_from",
        )
    if failures and hosts.is_first():
        print(f"\nWARNING: step {step} was not finite, and was skipped.", file=sys.stderr)
