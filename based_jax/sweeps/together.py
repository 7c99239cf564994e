"""Several seeds or rates of one small model as a single `vmap`, to fill an accelerator."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from based_jax.data.batches import read_ahead, stack
from based_jax.data.protocol import TrainingData
from based_jax.evaluation.held_out import held_out_scores
from based_jax.model.language_model import LanguageModel
from based_jax.system import hosts
from based_jax.training.progress import evaluation_due, good_enough
from based_jax.training.schedule import Schedule
from based_jax.training.step import Trainer


def train_together(
    runs: Sequence[tuple[Trainer, TrainingData]],
) -> list[tuple[LanguageModel | None, int]]:
    """Each run's model, or None if it diverged, and its last step. Nothing is checkpointed."""
    first = runs[0][0]
    settings, rows = first.config.train, range(first.config.train.batch_size)
    schedules = [Schedule.of(trainer.config.optimizer, settings.steps) for trainer, _ in runs]
    states = [trainer.initial_state() for trainer, _ in runs]
    state = jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)
    update = jax.jit(jax.vmap(first.update), donate_argnums=0)
    batches = read_ahead(
        lambda step: stack([data.batch(step, rows) for _, data in runs]), range(settings.steps)
    )
    ends: dict[int, tuple[LanguageModel | None, int]] = {}
    for step, batch in enumerate(tqdm(batches, total=settings.steps, mininterval=1), 1):
        hosts.give_way()
        rates = np.array([schedule.rate(step - 1) for schedule in schedules], np.float32)
        state, results = update(state, batch, rates)
        last = step == settings.steps
        failed = results["failures"] >= (1 if last else settings.max_failures)
        for index in np.flatnonzero(failed).tolist():
            ends.setdefault(index, (None, step))
        for index, (trainer, data) in enumerate(runs if evaluation_due(step, settings) else ()):
            if index not in ends:
                model = trainer.adapted.build({n: w[index] for n, w in state.weights.items()})
                scores = held_out_scores(model, data, "validation", trainer.mesh, settings)
                if last or good_enough({"eval_accuracy": scores["accuracy"]}, settings):
                    ends[index] = model, step
        if len(ends) == len(runs):
            break
    return [ends[index] for index in range(len(runs))]
