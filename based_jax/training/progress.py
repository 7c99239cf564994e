"""A run on its way: what the loop and its hooks share. Every host holds one."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from based_jax.config.schema import Config
from based_jax.data.batches import Batch, read_ahead
from based_jax.data.protocol import TrainingData
from based_jax.model.language_model import LanguageModel
from based_jax.model.weights import Weights
from based_jax.runs.identity import Contents
from based_jax.runs.metrics import Row
from based_jax.runs.restoring import Diverged
from based_jax.runs.run_folder import RunFolder
from based_jax.system import hosts, preemption, storage
from based_jax.system.mesh import BatchLayout
from based_jax.training import stopping
from based_jax.training.objectives import check_figures
from based_jax.training.schedule import Schedule
from based_jax.training.step import Figures, Trainer, TrainState
from based_jax.weights.origin import Origin
from pallas_kernels.errors import DeviceLost, UserError

Hook = Callable[["Progress"], None]
Inputs = tuple[TrainState, Batch, float]
"""Those of a step: the last is the learning rate."""


class Job(NamedTuple):
    """A run to begin or to resume, with the arguments of `train`.

    Attributes:
        leader: the validation scores of a run that this one has to rival.
        contents: those of its inputs, if the caller has fingerprinted them already.
    """

    trainer: Trainer
    data: TrainingData
    folder: RunFolder
    model: LanguageModel | None = None
    hooks: Sequence[Hook] = ()
    callbacks: Sequence[Callable[..., Any]] = ()
    profile_step: int | None = None
    leader: stopping.Curve = ()
    contents: Contents | None = None


@dataclasses.dataclass(eq=False)
class Progress:
    """A hook may read `step` and `weights`, set `averaged`, and call `log` and `stop`.

    Attributes:
        averaged: trained weights to score, save and return in place of those that are stepped.
        averaged_by: the name of the hook that set those.
        saved_step: that of the newest checkpoint, or 0.
        spared: the checkpoints that stay, however many follow.
        row: this step's metrics so far. It is empty at most steps.
        last_row: the newest that has a loss.
        figures: what the step gave, still on its devices.
        inputs: the step's batch and rate.
        curve: the validation scores so far.
        stopping: whether the hosts have agreed to stop before the end.
        failure: the first error on this host, which is raised once the step is saved.
    """

    job: Job
    step: int
    state: TrainState
    schedule: Schedule
    averaged: Weights | None = None
    averaged_by: str | None = None
    origin: Origin = Origin()
    saved_step: int = 0
    spared: Sequence[int] = ()
    row: Row = dataclasses.field(default_factory=dict)
    last_row: Row = dataclasses.field(default_factory=dict)
    figures: Figures = dataclasses.field(default_factory=dict)
    inputs: tuple[Batch, float] | None = None
    curve: stopping.Curve = ()
    stopping: bool = False
    failure: Exception | None = None

    def __post_init__(self) -> None:
        self._stop_asked = False
        self._seen: Figures = {}
        self._batches = self._read_batches()
        self.add_scores([])

    @property
    def weights(self) -> Weights:
        """The trained weights. The next step uses these arrays up, so keep only copies."""
        return {name: self.state.weights[name] for name in self.job.trainer.trained}

    def log(self, **figures: Any) -> None:
        """Adds single numbers to this step's row of metrics."""
        check_figures(figures, "a hook or a callback")
        self.row |= {"step": self.step} | {name: float(x) for name, x in figures.items()}

    def stop(self) -> None:
        """Saves and stops, as SIGTERM does."""
        self._stop_asked = True

    @property
    def config(self) -> Config:
        return self.job.trainer.config

    @property
    def finished(self) -> bool:
        return self.step >= self.ending.step and not self.stopping

    @property
    def is_going(self) -> bool:
        return self.step < self.ending.step and not self.stopping

    @property
    def must_stop(self) -> bool:
        """On this host, which the others have yet to hear."""
        return preemption.requested() or self._stop_asked or self.failure is not None

    @property
    def is_evaluated(self) -> bool:
        settings = self.config.train
        due = self.step % (settings.eval_every or settings.steps) == 0
        return due or self.step == self.ending.step

    @property
    def is_logged(self) -> bool:
        due = self.step == 1 or self.step % self.config.train.log_every == 0
        return due or self.is_evaluated or self.is_diagnosed(self.step)

    def is_diagnosed(self, step: int) -> bool:
        every = self.config.train.diagnostics_every
        return every is not None and (step == 1 or step % every == 0)

    def observe(self, inputs: tuple[Batch, float]) -> Figures:
        """What a step from the present weights would show inside."""
        with jax.set_mesh(self.job.trainer.mesh):
            return self.job.trainer.observe(self.state, *inputs)

    def learning_rate(self, step: int) -> float:
        return self.ending.cooled(self.schedule).rate(step - 1)

    def next_inputs(self) -> Inputs:
        self.inputs = next(self._batches), self.learning_rate(self.step + 1)
        # Before the step, which uses the weights up.
        self._seen = self.observe(self.inputs) if self.is_diagnosed(self.step + 1) else {}
        return self.state, *self.inputs

    def advance(self, state: TrainState, figures: Figures, stopping: bool) -> None:
        self.step += 1
        self.state = state
        self.figures = figures | {name: x for name, x in self._seen.items() if name not in figures}
        self.stopping = stopping
        self.row = {}

    def add_scores(self, rows: Sequence[Row]) -> None:
        """Takes in validation scores, which may move the run's end."""
        self.curve = [*self.curve, *stopping.curve_of(rows)]
        self.ending = stopping.ending(self.curve, self.config, self.job.leader)

    def scored_weights(self) -> Weights:
        """The trained weights that stand in for the stepped ones, or else none."""
        stepped = self.weights
        averaged = self.job.trainer.optimizer.averaged(self.state.optimizer, stepped)
        averaged = self.averaged or averaged
        if averaged and averaged.keys() != stepped.keys():
            raise UserError("progress.averaged must have the names of progress.weights")
        return {name: jnp.asarray(x, stepped[name].dtype) for name, x in averaged.items()}

    def scored_model(self) -> LanguageModel:
        """It shares the state's arrays, which the next step uses up."""
        return self.job.trainer.adapted.build(self.state.weights | self.scored_weights())

    def with_origin(self, model: LanguageModel) -> LanguageModel:
        origin = dataclasses.replace(self.origin, step=self.step, finished=self.finished)
        return origin.given_to(model)

    @contextlib.contextmanager
    def deferring_failure(self) -> Iterator[None]:
        try:
            yield
        except preemption.Preempted:
            pass
        except DeviceLost:  # Saving would wait on that device for ever.
            raise
        except Exception as error:
            self.failure = self.failure or error

    def explained_failure(self) -> Exception | None:
        error = self.failure
        is_mistake = isinstance(error, (UserError, *storage.failures()))
        if isinstance(error, Diverged) or not (is_mistake and self.saved_step):
            return error
        return UserError(f"{error}. Step {self.saved_step} is saved; the same command goes on")

    def _read_batches(self) -> Iterator[Batch]:
        """Each is read a step early, so that the hosts hear of a failure before they need it."""
        mesh = self.job.trainer.mesh
        layout = BatchLayout(mesh, self.config.train.batch_size)
        data = self.job.data
        steps = range(self.step, self.config.train.steps)
        batches = read_ahead(lambda step: data.batch(step, layout.rows), steps)
        upcoming = hosts.together(lambda: next(batches, None))
        while (batch := upcoming) is not None:
            with self.deferring_failure():
                upcoming = next(batches, None)
            with jax.set_mesh(mesh):
                batch = layout.place(batch)
            yield batch


def name_of_hook(hook: Hook) -> str:
    return getattr(hook, "__name__", type(hook).__name__)
