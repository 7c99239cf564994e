"""The steps of one sitting. Whatever fails or interrupts them, the weights are saved first."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from tqdm import tqdm

from based_jax.checkpoints.restoring import Diverged
from based_jax.checkpoints.saver import Saver
from based_jax.data.batches import Batch, read_ahead
from based_jax.data.protocol import TrainingData
from based_jax.evaluation.held_out import held_out_scores
from based_jax.model.language_model import LanguageModel
from based_jax.system import hosts, preemption, storage, terminal
from based_jax.system.mesh import BatchLayout
from based_jax.training import resume, stopping, stored_state
from based_jax.training.metrics import MetricsLog, Profile, Row, Speedometer
from based_jax.training.objectives import check_figures
from based_jax.training.step import Trainer
from pallas_kernels.errors import UserError

Callback = Callable[[int, LanguageModel, Row], Any]


class Progress:
    """A run on its way. Every host holds one, and makes the same calls.

    Attributes:
        step, state: where it is.
        scores: the held-out scores at this step, once this sitting has measured them.
        interrupted: whether a SIGTERM or a failure has stopped it.
        ending: the end that its validation scores call for so far.
    """

    def __init__(
        self,
        trainer: Trainer,
        data: TrainingData,
        start: resume.Position,
        log: MetricsLog,
        saver: Saver,
        callbacks: Sequence[Callback] = (),
        leader: stopping.Curve = (),
    ) -> None:
        self._trainer, self._data, self._log, self._saver = trainer, data, log, saver
        self._settings = trainer.config.train
        self.step, self.state, self._schedule, self._row, self._is_branch = start
        self._callbacks, self._stop_asked = callbacks, False
        self.scores: Row | None = None
        self.interrupted = False
        self._saved_step = 0 if self._is_branch else self.step
        self._trouble: Exception | None = None
        self._leader = leader
        self._judge()

    def advance(self, profile: Profile) -> None:
        """Goes on to the end or an interruption. A failure is raised once the step is saved."""
        try:
            if self._is_branch:  # From here on it does not depend on the other run.
                self._write_checkpoint()
            self._catch_up()
            if not (self.interrupted or self.finished()):
                self._take_steps(profile)
        except BaseException as error:
            # Waiting takes every host, and the others may not have this error.
            if isinstance(error, Diverged) or jax.process_count() == 1:
                with contextlib.suppress(UserError):
                    self._saver.finish()
            raise
        self._saver.finish()
        with self._deferring_failure():
            self._log.publish()
            self._log.plot()
        hosts.raise_on_all(self._explained(self._trouble))

    def finished(self) -> bool:
        done = self.step >= self.ending.step and not self.interrupted
        return hosts.on_any(done or stopping.good_enough(self._log.last, self._settings))

    def _catch_up(self) -> None:
        """Does what may have been left between the last sitting's save and its end."""
        with self._deferring_failure():
            if self._row and self._log.last.get("step") != self.step:
                self._log.write(self._row)
        self.interrupted = hosts.on_any(self._must_stop())
        due = self.step > 0 and not self._is_branch and self._evaluation_due()
        scored = hosts.on_any(any(key.startswith("eval_") for key in self._log.last))
        # A finished run is scored again for its report, since the held-out data may have changed.
        if not self.interrupted and ((due and not scored) or (self.step and self.finished())):
            self._evaluate(logged=not scored)

    def _take_steps(self, profile: Profile) -> None:
        settings, first = self._settings, self.step + 1
        speedometer, unread = Speedometer(self._trainer, self._data, self.step), None
        hidden = not hosts.is_first()
        with tqdm(total=settings.steps, initial=self.step, mininterval=1, disable=hidden) as bar:
            for batch in self._batches():
                self.step, self.scores = self.step + 1, None
                with self._deferring_failure():
                    profile.before(self.step, self.state)
                rate = self.ending.cooled(self._schedule).rate(self.step - 1)
                # Both are read a step behind, so that the devices always have the next one queued.
                ballot = hosts.vote(self._must_stop())
                with jax.set_mesh(self._trainer.mesh):
                    self.state, results = self._trainer.step(self.state, batch, rate)
                if unread:
                    _check_failures(*unread, settings.max_failures)
                unread, self.interrupted = (self.step, results), bool(ballot)

                evaluate = self._evaluation_due()
                logged, self._row = evaluate or self.step % settings.log_every == 0, {}
                if logged or self.step == 1:
                    self._row = {"step": self.step, **{k: x.item() for k, x in results.items()}}
                    if self._trainer.own["optimizer"] is None:
                        self._row["learning_rate"] = rate
                    self._row |= speedometer.read(self.step)
                    status = "loss {loss:.3f}, {tokens_per_second:,.0f} tokens/s"
                    bar.set_postfix_str(status.format(**self._row), refresh=False)
                bar.update()
                if self._row or self.step == first or jax.process_count() == 1:
                    self.interrupted = hosts.on_any(self._must_stop())
                if self._record(results, evaluate):
                    break
                if self._row:
                    self._saver.check()
                    speedometer.restart(self.step)

    def _record(self, results: dict[str, jax.Array], evaluate: bool) -> bool:
        """Saves, logs and evaluates as is due, in that order. Returns whether to stop."""
        settings = self._settings
        last = self.step == self.ending.step
        if last or self.interrupted or self.step % settings.checkpoint_every == 0:
            self._save(results, last)
        with self._deferring_failure():
            if self._row:
                self._log.write(self._row)
            if self._saved_step == self.step:
                self._log.publish()
        if evaluate and not self.interrupted:
            self._evaluate()
            last |= self.step == self.ending.step
            last |= stopping.good_enough(self.scores or {}, settings)
        if self._callbacks and self._row and not self.interrupted:
            self._call_back()
            self.interrupted = hosts.on_any(self._must_stop()) and not last
        if last or self.interrupted:
            self._save(results, last)
        return last or self.interrupted

    def _save(self, results: dict[str, jax.Array], last: bool) -> None:
        # Weights that give a non-finite loss must not push out a good checkpoint.
        if results["failures"]:
            if last:
                _check_failures(self.step, results, limit=1)
        elif self._saved_step != self.step:
            self._write_checkpoint()

    def _write_checkpoint(self) -> None:
        notes = {"schedule": self._schedule._asdict(), "row": storage.finite(self._row)}
        items = stored_state.items_of(self._trainer, self.state)
        self._saver.save(self.step, items, notes, set(self._trainer.trained))
        self._saved_step = self.step

    def _call_back(self) -> None:
        model = self._trainer.model(self.state)
        for callback in self._callbacks:
            with self._deferring_failure():
                try:
                    figures = callback(self.step, model, dict(self._log.last))
                except StopIteration:
                    figures, self._stop_asked = None, True
                if isinstance(figures, dict) and figures:
                    check_figures(figures, "a callback")
                    self._log.write({"step": self.step} | {k: float(x) for k, x in figures.items()})

    def _evaluate(self, logged: bool = True) -> None:
        trainer = self._trainer
        model = trainer.model(self.state)
        with self._deferring_failure():
            scores = held_out_scores(model, self._data, "validation", trainer.mesh, self._settings)
            self.scores = {f"eval_{key}": x for key, x in scores.items() if key != "sets"}
            if logged and self.scores:
                self._log.write({"step": self.step} | self.scores)
        self.interrupted = self.scores is None
        self._judge()

    def _evaluation_due(self) -> bool:
        return stopping.evaluation_due(self.step, self._settings, self.ending)

    def _judge(self) -> None:
        levels = self._settings.stop_gain is not None
        curve = hosts.from_first(lambda: stopping.curve_of(self._log.rows)) if levels else ()
        self.ending = stopping.ending(curve, self._trainer.config, self._leader)

    def _batches(self) -> Iterator[Batch]:
        """Each is read a step early, so that the hosts hear of a failure before they need it."""
        layout = BatchLayout(self._trainer.mesh, self._settings.batch_size)
        steps = range(self.step, self._settings.steps)
        batches = read_ahead(lambda step: self._data.batch(step, layout.rows), steps)
        upcoming = hosts.together(lambda: next(batches, None))
        while (batch := upcoming) is not None:
            with self._deferring_failure():
                upcoming = next(batches, None)
            with jax.set_mesh(self._trainer.mesh):
                batch = layout.place(batch)
            yield batch

    def _must_stop(self) -> bool:
        failed = self._trouble is not None or self._saver.failed
        return preemption.requested() or self._stop_asked or failed

    @contextlib.contextmanager
    def _deferring_failure(self) -> Iterator[None]:
        try:
            yield
        except preemption.Preempted:
            pass
        except Exception as error:
            self._trouble = self._trouble or error

    def _explained(self, error: Exception | None) -> Exception | None:
        if not isinstance(error, (UserError, *storage.failures())) or not self._saved_step:
            return error
        return UserError(f"{error}. Step {self._saved_step} is saved; the same command goes on")


def _check_failures(step: int, results: dict[str, Any], limit: int) -> None:
    failures = int(results["failures"])
    if failures >= limit:
        raise Diverged(
            step,
            f"the loss or gradient was not finite for {failures} step(s) up to step {step}, and "
            "the weights were kept from it; start a run with a lower optimizer.learning_rate, "
            "from this one's last checkpoint with train.init_from",
        )
    if failures and hosts.is_first():
        terminal.warn(f"step {step} was not finite, and was skipped.")
