"""The training loop."""

import contextlib
import os
import sys
from typing import Any

import jax
from tqdm import tqdm

from based_jax import hosts
from based_jax.config.schema import Config
from based_jax.data.batches import training_batches
from based_jax.data.training_data import TrainingData
from based_jax.evaluation.perplexity import perplexity
from based_jax.locking import sole_writer
from based_jax.mesh import BatchLayout, make_mesh
from based_jax.training import checkpoints, resume
from based_jax.training.metrics import MetricsLog, Profile, Speedometer
from based_jax.training.run_folder import RunFolder
from based_jax.training.step import Trainer
from pallas_kernels.errors import UserError


def train(
    config: Config, workdir: str | os.PathLike, *, profile_step: int | None = None
) -> dict[str, Any]:
    """Trains to `config.train.steps`, from the newest checkpoint in `workdir` if there is one.

    Returns the last row of metrics, whether the run finished, and the paths of it and its plot.
    """
    trainer = Trainer(config, make_mesh(config.mesh))
    data, run = TrainingData(config), RunFolder(workdir)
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
        step = _advance(trainer, data, start, log, saver, profile)
        log.plot()
    paths = {"workdir": str(run.path), "plot": str(log.plot_path)}
    return {**log.rows[-1], "step": step, "finished": step == config.train.steps, **paths}


def _advance(
    trainer: Trainer,
    data: TrainingData,
    start: resume.Position,
    log: MetricsLog,
    saver: checkpoints.Saver,
    profile: Profile,
) -> int:
    """Steps until the end or a preemption, and returns the step reached."""
    settings, mesh = trainer.config.train, trainer.mesh
    step, state, schedule = start
    layout = BatchLayout(mesh, settings.batch_size, trainer.config.data.length)
    steps = range(step, settings.steps)
    batches = training_batches(data.stream, steps, settings.batch_size, layout.rows)
    speedometer, unread = Speedometer(trainer, step), None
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
            evaluate = last or step % (settings.eval_every or settings.steps) == 0
            if evaluate or step % settings.log_every == 0 or step == 1:
                row = {"step": step, **{key: value.item() for key, value in results.items()}}
                row |= {"learning_rate": rate, **speedometer.read(step)}
                if evaluate and data.held_out:
                    model = trainer.blueprint.build(state.weights)
                    rows = settings.batch_size // settings.microbatches
                    scores = perplexity(model, data.held_out, mesh, rows)
                    row |= {f"eval_{key}": value for key, value in scores.items()}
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
            if preempted:
                break
    return step


def _check_failures(step: int, results: dict[str, jax.Array], limit: int) -> None:
    failures = int(results["failures"])
    if failures >= limit:
        raise UserError(
            f"the loss or gradient was not finite for {failures} step(s) up to step {step}, and "
            "the weights were kept from it; start a run with a lower optimizer.learning_rate, "
            "from this one's last checkpoint with train.init_from"
        )
    if failures and hosts.is_first():
        print(f"\nWARNING: step {step} was not finite, and was skipped.", file=sys.stderr)
