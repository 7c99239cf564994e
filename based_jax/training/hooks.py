"""What the loop does after each step. Every host makes the same calls, in the same order.

A hook that can fail on one host alone defers its failure, so that all can save and stop together.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from tqdm import tqdm

from based_jax.evaluation.held_out import held_out_scores
from based_jax.model.language_model import LanguageModel
from based_jax.runs import kernel_choices
from based_jax.runs.metrics import Row
from based_jax.runs.restoring import AVERAGED, Diverged
from based_jax.runs.saver import Saver
from based_jax.system import hosts, storage, terminal
from based_jax.training import diagnostics
from based_jax.training.metrics import MetricsLog, Speedometer
from based_jax.training.optimizers import has_own_rate
from based_jax.training.progress import Progress, name_of_hook
from based_jax.training.step import Figures
from pallas_kernels.errors import UserError

Callback = Callable[[int, LanguageModel, Row], Any]
PLOT = "loss.png"
PROFILED_STEPS = 3


class FiniteCheck:
    """Reads each step's failures a step late, so that the devices always have the next queued."""

    def __init__(self) -> None:
        self._unread: tuple[Figures, Any] = {}, None

    def __call__(self, progress: Progress) -> None:
        figures, inputs = self._unread
        self._unread = progress.figures, progress.inputs
        failures = int(figures.get("failures", 0))
        if failures >= progress.config.train.max_failures:
            raise _diverged(progress, progress.step - 1, failures, inputs)
        if failures:
            where = _where(progress, inputs) if failures == 1 else ""
            if hosts.is_first():
                terminal.warn(f"step {progress.step - 1} was not finite, and was skipped.{where}")


class Saving(contextlib.AbstractContextManager["Saving"]):
    def __init__(self, progress: Progress, kernels: Mapping[str, str]) -> None:
        self._progress = progress
        self._kernels = kernels
        keep = progress.config.train.keep_checkpoints
        self._saver = Saver(progress.job.folder.checkpoints, keep, progress.spared)

    def when_due(self, progress: Progress) -> None:
        if progress.step % progress.config.train.checkpoint_every == 0 or not progress.is_going:
            self.save(progress)
        if progress.is_logged:
            self._saver.check()
        if self._saver.failed:  # Waiting for the save will then raise its error on every host.
            progress.stop()

    def before_stopping(self, progress: Progress) -> None:
        if not progress.is_going:
            self.save(progress)

    def save(self, progress: Progress) -> None:
        # Weights that give a non-finite loss must not push out a good checkpoint.
        if failures := int(progress.figures.get("failures", 0)):
            if progress.step == progress.ending.step:
                raise _diverged(progress, progress.step, failures, progress.inputs)
        elif progress.saved_step != progress.step:
            trainer = progress.job.trainer
            items = trainer.checkpoint_items(progress.state)
            if averaged := progress.scored_weights():
                items[AVERAGED] = averaged
            notes: Row = {
                "schedule": progress.schedule._asdict(),
                "row": storage.finite(progress.row),
            }
            if progress.averaged:
                notes["averaged_by"] = progress.averaged_by
            if self._kernels:
                hosts.on_first(lambda: kernel_choices.write(progress.job.folder, self._kernels))
            self._saver.save(progress.step, items, notes, set(trainer.trained))
            progress.saved_step = progress.step

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._saver.finish()
        elif jax.process_count() == 1:  # Waiting takes every host, and the others may not be here.
            with contextlib.suppress(UserError):
                self._saver.finish()


class Logging(contextlib.AbstractContextManager["Logging"]):
    """The rows of metrics, the progress bar and the plot."""

    def __init__(self, progress: Progress) -> None:
        job = progress.job
        self._progress = progress
        self.log = hosts.together(
            lambda: MetricsLog(job.folder.path, progress.step, job.trainer.config)
        )
        self._speedometer = Speedometer(job.trainer, job.data, progress.step)
        self._bar: tqdm | None = None

    def measure(self, progress: Progress) -> None:
        if self._bar is None:
            steps = progress.config.train.steps
            hidden = not hosts.is_first()
            self._bar = tqdm(total=steps, initial=progress.step - 1, mininterval=1, disable=hidden)
        if progress.is_logged:
            row = {"step": progress.step} | {name: x.item() for name, x in progress.figures.items()}
            if not has_own_rate(progress.job.trainer.own_optimizer):
                row["learning_rate"] = progress.learning_rate(progress.step)
            progress.row = progress.last_row = row | self._speedometer.read(progress.step)
            status = "loss {loss:.3f}, {tokens_per_second:,.0f} tokens/s"
            self._bar.set_postfix_str(status.format(**progress.row), refresh=False)
        self._bar.update()

    def write(self, progress: Progress) -> None:
        with progress.deferring_failure():
            if progress.row:
                self.log.write(progress.row)
            if progress.saved_step == progress.step:
                self.log.publish()
        if progress.is_logged:
            self._speedometer.restart(progress.step)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        if kind is None:
            with self._progress.deferring_failure():
                self.log.publish()
                self.log.plot(PLOT)
        self.log.close()


class Profiling(contextlib.AbstractContextManager["Profiling"]):
    """Traces a few steps, for TensorBoard's profiler or Perfetto."""

    def __init__(self, progress: Progress) -> None:
        self._tracing = False
        self.after_step(progress)

    def after_step(self, progress: Progress) -> None:
        first = progress.job.profile_step if hosts.is_first() else None
        if first is None or progress.step + 1 not in (first, first + PROFILED_STEPS):
            return
        jax.block_until_ready(progress.state)
        with progress.deferring_failure():
            self.__exit__()
            if progress.step + 1 == first:
                jax.profiler.start_trace(str(progress.job.folder.path / "tensorboard"))
                self._tracing = True

    def __exit__(self, *_: object) -> None:
        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()


def users_hooks(progress: Progress) -> None:
    for hook in progress.job.hooks:
        before = progress.averaged
        with progress.deferring_failure():
            hook(progress)
        if progress.averaged is not before:
            progress.averaged_by = name_of_hook(hook)


def evaluation(progress: Progress) -> None:
    if progress.is_evaluated and not progress.stopping:
        progress.row |= _held_out_figures(progress)
        progress.add_scores([storage.finite(progress.row)])


def callbacks(progress: Progress) -> None:
    """Each gets a copy of the model, which it may keep or change."""
    for callback in progress.job.callbacks if progress.is_logged and not progress.stopping else ():
        with progress.deferring_failure():
            model = progress.with_origin(jax.tree.map(jnp.copy, progress.scored_model()))
            try:
                figures = callback(progress.step, model, storage.finite(progress.row))
            except StopIteration:
                progress.stop()
            else:
                if isinstance(figures, dict) and figures:
                    progress.log(**{str(name): x for name, x in figures.items()})


def agree_on_stopping(progress: Progress) -> None:
    """Asks again where that costs nothing, so that a run stops at the step that asked for it."""
    if (progress.is_logged or jax.process_count() == 1) and progress.is_going:
        progress.stopping = hosts.on_any(progress.must_stop)


def catch_up(progress: Progress, saving: Saving, logging: Logging) -> None:
    """Does what an earlier process may have left between its last save and its exit."""
    rows = logging.log.rows
    last = hosts.from_first(lambda: next((row for row in reversed(rows) if "loss" in row), {}))
    if last.get("step") == progress.step:
        progress.row = dict(last)
    progress.last_row = progress.row or last
    if progress.config.train.may_end_early:
        progress.add_scores(hosts.from_first(lambda: [row for row in rows if "eval_loss" in row]))
    progress.stopping = hosts.on_any(progress.must_stop)
    if progress.step and not progress.saved_step:  # From here a branch needs its parent no more.
        saving.save(progress)
    elif progress.step:
        was_scored = "eval_loss" in progress.row
        if not was_scored and (progress.is_evaluated or progress.finished):
            progress.row |= {"step": progress.step}
            evaluation(progress)
        if progress.row:
            progress.last_row = last | progress.row
            logging.write(progress)
        if was_scored and progress.finished:  # For the report: held-out data may have changed.
            kept = {key: x for key, x in progress.row.items() if not key.startswith("eval_")}
            progress.last_row = kept | _held_out_figures(progress)


def _held_out_figures(progress: Progress) -> Row:
    job = progress.job
    scores = None
    with progress.deferring_failure():
        model = progress.scored_model()
        scores = held_out_scores(
            model, job.data, "validation", job.trainer.mesh, progress.config.train
        )
    progress.stopping = scores is None
    return {f"eval_{key}": x for key, x in (scores or {}).items() if key != "sets"}


def _where(progress: Progress, inputs: Any) -> str:
    """A sentence on a step that was not finite, from taking its batch again. Every host asks."""
    figures = {name: x.item() for name, x in progress.observe(inputs).items()}
    fault = diagnostics.first_fault(figures, progress.config.model)
    return f" {fault}." if fault else ""


def _diverged(progress: Progress, step: int, failures: int, inputs: Any) -> Diverged:
    what = f"the loss or gradient was not finite for {failures} step(s) up to step {step}"
    where = _where(progress, inputs)
    if not int(progress.state.updates):
        return Diverged(
            step,
            f"{what}.{where} No step has been finite, so the learning rate is not the cause; look "
            "at the first weights, and at any objective or layer of your own (`based check` tests "
            "one)",
        )
    origin = f", from this one's checkpoint {progress.saved_step} with train.init_from"
    return Diverged(
        step,
        f"{what}, and the weights were kept from it.{where} Start a run with a lower "
        f"optimizer.learning_rate{origin if progress.saved_step else ''}",
    )
