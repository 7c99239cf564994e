"""Probes of a user's own optimiser and objective. One that cannot be probed is not compared."""

import contextlib
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from based_jax.data.batches import Batch
from based_jax.data.protocol import TrainingData
from based_jax.model.lora import Adapted
from based_jax.model.weights import Weights
from based_jax.runs import probes
from based_jax.runs.identity import UNKNOWN_CODE, Contents, Fields
from based_jax.system import hosts
from based_jax.training import objectives, optimizers
from based_jax.training.objectives import Objective
from based_jax.training.step import Trainer

# An optimiser takes a step with a gradient of each size, so that its ε and its clipping show.
GRADIENT_SIZES = (1e-6, 1e-2, 10.0, 1e-2)
# It does so from each of these steps, which lie 1.4% apart, so that its schedule shows.
STEPS = np.geomspace(1, 1e6, 1024).astype(np.int32) - 1
STEPS_IN_A_ROW = 128
WIDEST = 4


def contents(trainer: Trainer, data: TrainingData, objective: Objective) -> Contents:
    """Every host must call it."""
    found: Contents = {"optimizer": "", "objective": ""}
    if trainer.own_optimizer is not None:
        found["optimizer"] = hosts.from_first(lambda: _of_optimizer(trainer))
    if type(trainer.own_objective).__module__.startswith("based_jax."):
        found["objective"] = UNKNOWN_CODE  # A linearisation has checked its own.
    elif trainer.own_objective is not None:
        rows = range(min(2, trainer.config.train.batch_size))
        found["objective"] = _of_objective(
            trainer, objective, hosts.together(lambda: data.batch(0, rows))
        )
    return found


def _of_optimizer(trainer: Trainer) -> Fields:
    """On weights of the real names, but so small that any mesh and model give the same values."""
    given = trainer.own_optimizer
    given = given if optimizers.has_own_rate(given) else given(optimizers.PROBED_RATE)
    optimizer = optax.with_extra_args_support(given)
    weights = {}
    for index, name in enumerate(trainer.trained):
        like = trainer.adapted.shapes[name]
        shape = tuple(min(size, WIDEST) for size in like.shape)
        weights[name] = probes.weight(shape, like.dtype, None, index)

    def update(weights: Weights, state: Any, step: jax.Array, size: jax.Array) -> tuple[Any, Any]:
        def loss(weights: Weights) -> jax.Array:
            flat = _flat(weights)
            return size * jnp.square(flat - probes.noise(flat.shape, step)).sum()

        def at_step(path: tuple[Any, ...], x: Any) -> Any:
            is_count = jax.tree_util.keystr(path).endswith("count") and not jnp.ndim(x)
            return jnp.asarray(step, x.dtype) if is_count else x

        value, gradient = jax.value_and_grad(loss)(weights)
        extras = {"value": value, "grad": gradient, "value_fn": loss}
        state = jax.tree.map_with_path(at_step, state)
        change, new = optimizer.update(gradient, state, weights, **extras)
        return optax.tree.cast_like(new, state), probes.sums(_flat(change), 0)

    def from_step(weights: Weights, first: jax.Array) -> jax.Array:
        steps = first + jnp.arange(len(GRADIENT_SIZES))
        state = trainer.optimizer.init(weights)
        inputs = steps, jnp.array(GRADIENT_SIZES)
        return jax.lax.scan(lambda state, x: update(weights, state, *x), state, inputs)[1]

    try:
        program, notes = probes.compiled(jax.vmap(from_step, (None, 0)), weights, STEPS)
    except Exception:  # It may hold arrays of the real shapes. The first step raises any fault.
        return UNKNOWN_CODE
    found = np.asarray(program(weights, STEPS), float)
    stretches = found.reshape(-1, STEPS_IN_A_ROW, *found.shape[1:]).sum(axis=1)
    return probes.probe([probes.row(x) for x in stretches.reshape(-1, found.shape[-1])]) | notes


def _of_objective(trainer: Trainer, objective: Objective, batch: Batch) -> Fields:
    config = trainer.config
    blueprint = Adapted(dataclasses.replace(config.model, dtype="float32"), config.lora)

    @jax.value_and_grad
    def loss(trained: Weights, learned: Weights, objective: Objective, batch: Batch) -> jax.Array:
        key = jax.random.key(0)
        weights = learned | trained
        if weights.keys() != blueprint.shapes.keys():  # A mixer has arrays that are no parameters.
            weights = blueprint.initial_weights(key) | weights
        part = objectives.Microbatch(**batch._asdict(), key=key, remat=config.train.remat)
        return objectives.loss_and_figures(objective(blueprint.build(weights), part))[0]

    learned = {}
    for index, name in enumerate(blueprint.learned):
        like = blueprint.shapes[name]
        learned[name] = probes.weight(
            like.shape, like.dtype, trainer.shardings.weights[name], index
        )
    inputs = {name: learned[name] for name in trainer.trained}, learned, objective, batch
    # It may need the run's own mesh or batch size. The first step raises any fault.
    with contextlib.suppress(Exception):
        program, notes = probes.compiled(loss, *inputs)
        value, gradient = program(*inputs)
        rows = [probes.summary([value]), probes.summary(jax.tree.leaves(gradient))]
        return probes.probe(rows, trainer.mesh) | notes
    return UNKNOWN_CODE


def _flat(arrays: Any) -> jax.Array:
    return jnp.concatenate([jnp.float32(x).ravel() for x in jax.tree.leaves(arrays)])
