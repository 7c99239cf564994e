"""Several seeds or rates of one small model as a single `vmap`, to fill an accelerator."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from based_jax.data.batches import read_ahead, stack
from based_jax.data.protocol import TrainingData
from based_jax.evaluation.held_out import held_out_scores
from based_jax.model.language_model import LanguageModel
from based_jax.system import hosts, storage
from based_jax.training import stopping
from based_jax.training.schedule import Schedule
from based_jax.training.step import Trainer


class End(NamedTuple):
    """A run's model, or None if it diverged, its last step and its validation scores."""

    model: LanguageModel | None
    step: int
    curve: stopping.Curve = ()


def train_together(
    runs: Sequence[tuple[Trainer, TrainingData]], leader: stopping.Curve = ()
) -> list[End]:
    """Nothing is checkpointed."""
    first = runs[0][0]
    settings, rows = first.config.train, range(first.config.train.batch_size)
    schedules = [Schedule.of(trainer.config.optimizer, settings.steps) for trainer, _ in runs]
    states = [trainer.initial_state() for trainer, _ in runs]
    state = jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)
    update = jax.jit(jax.vmap(first.update), donate_argnums=0)
    batches = read_ahead(
        lambda step: stack([data.batch(step, rows) for _, data in runs]), range(settings.steps)
    )
    ends: dict[int, End] = {}
    curves: list[list[tuple[int, float]]] = [[] for _ in runs]
    endings = [stopping.ending((), first.config)] * len(runs)
    for step, batch in enumerate(tqdm(batches, total=settings.steps, mininterval=1), 1):
        hosts.give_way()
        rates = [e.cooled(s).rate(step - 1) for e, s in zip(endings, schedules, strict=True)]
        state, results = update(state, batch, np.array(rates, np.float32))
        for index, failures in enumerate(results["failures"].tolist()):
            (trainer, data), ending = runs[index], endings[index]
            if failures >= (1 if step == ending.step else settings.max_failures):
                ends.setdefault(index, End(None, step))
            if index not in ends and stopping.evaluation_due(step, settings, ending):
                model = trainer.adapted.build({n: w[index] for n, w in state.weights.items()})
                scores = held_out_scores(model, data, "validation", trainer.mesh, settings)
                row = {"step": step} | {f"eval_{k}": scores[k] for k in ("accuracy", "loss")}
                curves[index] += stopping.curve_of([storage.finite(row)])
                endings[index] = stopping.ending(curves[index], trainer.config, leader)
                if step == endings[index].step or stopping.good_enough(row, settings):
                    ends[index] = End(model, step, curves[index])
        if len(ends) == len(runs):
            break
    return [ends[index] for index in range(len(runs))]
