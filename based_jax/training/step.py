"""One update of the weights."""

import copy
import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from based_jax.config.schema import Config
from based_jax.data.batches import Batch
from based_jax.data.protocol import TrainingData
from based_jax.model.lora import Adapted
from based_jax.model.weights import Blueprint, Weights, matching
from based_jax.nn import kinds, variables
from based_jax.runs.checksums import Arrays
from based_jax.system.compiling import shared
from based_jax.system.mesh import batch_shards, make_mesh
from based_jax.system.token_ids import IGNORED
from based_jax.training import diagnostics, objectives, optimizers, sown
from based_jax.training.causality import causality_warning
from based_jax.training.distillation import Distillation
from based_jax.training.objectives import Figures, Objective
from pallas_kernels.errors import UserError


class TrainState(NamedTuple):
    """All that a step reads, but for its batch and rate.

    Attributes:
        weights: all of the model's arrays, trained or not.
        updates, failures: the finite steps, and the others since the last finite one.
        objective: a pytree, whose arrays, such as a teacher's, never change and are not stored.
    """

    weights: Weights
    optimizer: Any
    updates: Any
    failures: Any
    seed: Any
    objective: Any


class Measured(NamedTuple):
    """What a batch shows. Over microbatches, each counts by its share of the labels.

    Attributes:
        loss: the objective's, without what layers sow, which `figures` has as `auxiliary_loss`.
        seen: the sizes and sown values, if the model was watched.
        variables: the new values of those that are not parameters.
    """

    loss: Any
    figures: Figures
    seen: Figures
    gradient: Weights
    variables: Weights

    @property
    def total(self) -> jax.Array:
        return (
            self.loss + self.figures["auxiliary_loss"]
            if "auxiliary_loss" in self.figures
            else self.loss
        )


class Trainer:
    """The pure functions of training, for one config on one mesh.

    An Optax `optimizer` or an `objective` takes the place of what the config says.
    """

    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        optimizer: Any = None,
        objective: Objective | None = None,
    ) -> None:
        _check_fits(config, mesh)
        self.config = config
        self.mesh = mesh
        self.adapted = Adapted(config.model, config.lora)
        self.blueprint = Blueprint(config.model) if config.lora else self.adapted
        self.trained = _trained(self.adapted, config)
        self.own_optimizer = optimizer
        self.own_objective = objective
        if optimizer is None:
            self.optimizer = optimizers.from_config(config.optimizer, self.adapted, self.trained)
        else:
            self.optimizer = optimizers.from_optax(optimizer, self.adapted)
        if config.distill is None:
            self.objective: Any = objectives.as_pytree(objective or objectives.cross_entropy)
        elif objective is None:
            self.objective = Distillation.abstract(config, mesh)
        else:
            raise UserError("`distill` is an objective too; drop it from the config, or drop yours")

        self._warnings: dict[int, str | None] = {}
        self._whole = NamedSharding(mesh, PartitionSpec())
        self._shapes = jax.eval_shape(self._start, self.adapted.shapes, self.seed, self.objective)
        self.shardings = self._lay_out()
        outputs = self.shardings, self._whole
        self.step = jax.jit(self.update, out_shardings=outputs, donate_argnums=0)
        self.observe = jax.jit(
            functools.partial(diagnostics.observe, self), out_shardings=self._whole
        )
        self._draw = jax.jit(
            self.blueprint.initial_weights, out_shardings=self.blueprint.shardings(mesh)
        )
        self._begin = jax.jit(self._start, out_shardings=self.shardings, donate_argnums=(0, 2))

    def update(self, state: TrainState, batch: Batch, rate: Any) -> tuple[TrainState, Figures]:
        """What `step` compiles. A step that is not finite changes only `failures`."""
        return self.apply(state, batch, rate, self.measure(state, batch))

    def apply(
        self, state: TrainState, batch: Batch, rate: Any, measured: Measured
    ) -> tuple[TrainState, Figures]:
        def loss_at(trained: Weights) -> jax.Array:
            return self.measure(state._replace(weights=state.weights | trained), batch).total

        gradient = measured.gradient
        squared_norm = shared(_squared_norm, self.config.model.repeats)
        norm = jnp.sqrt(jnp.stack([squared_norm(g) for g in gradient.values()]).sum())
        finite = jnp.isfinite(measured.total) & jnp.isfinite(norm)
        now = optimizers.Moment(state.updates, rate, measured.total, norm, finite)
        trained = {name: state.weights[name] for name in self.trained}
        trained, moments = self.optimizer.apply(trained, gradient, state.optimizer, now, loss_at)
        kept = {n: jnp.where(finite, x, state.weights[n]) for n, x in measured.variables.items()}
        failures = jnp.where(finite, 0, state.failures + 1)
        after = state._replace(
            weights=state.weights | kept | trained,
            optimizer=moments,
            updates=state.updates + finite,
            failures=failures,
        )
        figures = {"loss": measured.loss, "gradient_norm": norm, "failures": failures}
        return after, figures | measured.figures

    def loss_and_gradient(self, weights: Weights, batch: Batch) -> tuple[jax.Array, Weights]:
        measured = self.measure(TrainState(weights, None, 0, 0, 0, self.objective), batch)
        return measured.total, measured.gradient

    def measure(self, state: TrainState, batch: Batch, watched: bool = False) -> Measured:
        settings, count = self.config.train, self.config.train.microbatches
        learned = set(self.adapted.learned)
        others = {name: x for name, x in state.weights.items() if name not in learned}

        def share(trained: Weights, written: Weights, part: Batch, index: Any) -> tuple:
            key = jax.random.fold_in(jax.random.key(state.seed), state.updates * count + index)
            model = self.adapted.build_apart(state.weights | written | trained)
            if settings.update_variables:
                model.train()
            model.watched = watched
            before = jax.tree.map(lambda x: x, model)
            result = state.objective(model, objectives.Microbatch(*part, key, settings.remat))
            loss, figures = objectives.loss_and_figures(result)
            if (auxiliary := variables.sown_loss(model)) is not None:
                figures["auxiliary_loss"] = auxiliary
            changes = variables.changes(before, model)
            sums = loss, figures, sown.figures(model, changes, state.weights) if watched else {}
            if count > 1:
                labels = (part.labels != IGNORED).sum() / objectives.scored(batch.labels)
                sums = optax.tree.scale(labels, sums)
            written = sown.written(changes, others) if settings.update_variables else {}
            measured = Measured(*sums, {}, written)
            return measured.total, measured

        def with_gradient(written: Weights, part: Batch, index: Any) -> Measured:
            trained = {name: state.weights[name] for name in self.trained}
            gradient, measured = jax.grad(share, has_aux=True)(trained, written, part, index)
            return measured._replace(gradient=gradient)

        if count == 1:
            return with_gradient({}, batch, 0)
        # Row r joins part r % count, so that no row leaves its device.
        parts = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), batch)
        # So that finding its shapes does not trace it again.
        once = jax.jit(with_gradient, inline=True)
        first = jax.tree.map(lambda x: x[0], (parts, jnp.arange(count)))
        zero = optax.tree.zeros_like(once.eval_shape({}, *first))
        zero = zero._replace(variables={name: others[name] for name in zero.variables})

        def add(total: Measured, inputs: tuple) -> tuple[Measured, None]:
            part = once(total.variables, *inputs)
            return Measured._make([*optax.tree.add(total[:-1], part[:-1]), part.variables]), None

        return jax.lax.scan(add, zero, (parts, jnp.arange(count)))[0]

    def serving(self, config: Config) -> "Trainer":
        """A trainer for `config`, which keeps these compilations if only seeds and rate differ."""
        if with_trial(config, 0, 0) != with_trial(self.config, 0, 0):
            return Trainer(config, make_mesh(config.mesh), self.own_optimizer, self.own_objective)
        twin = copy.copy(self)
        twin.config = config
        return twin

    @property
    def seed(self) -> np.uint32:
        return np.uint32(self.config.train.seed)

    def warning(self, data: TrainingData) -> str | None:
        """What must stand beside this model's figures, if anything. Every host must ask."""
        length, required = max(data.shapes)[0], self.config.train.require_causal
        if length not in self._warnings:
            self._warnings[length] = causality_warning(self.config.model, length, required)
        return self._warnings[length]

    def live_objective(self) -> Objective:
        """With arrays of its own on the mesh, for a state to hold."""
        if self.config.distill is not None:
            return self.objective.loaded(self.mesh)
        return jax.tree.map(jnp.copy, jax.device_put(self.objective, self.shardings.objective))

    def initial_state(self, weights: Weights | None = None, objective: Any = None) -> TrainState:
        """Drawn straight into its shards, but for any `weights`, which it uses up."""
        weights = weights or self._draw(jax.random.key(self.config.train.seed))
        return self._begin(weights, self.seed, objective or self.live_objective())

    def abstract_state(self) -> TrainState:
        return jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            self._shapes,
            self.shardings,
        )

    def checkpoint_items(self, state: TrainState) -> Arrays:
        counters = {"adam": state.updates, "failures": state.failures}
        moments = self.optimizer.items(state.optimizer)
        return {"weights": state.weights, **moments, "counters": counters}

    def abstract_items(self) -> Arrays:
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding or self._whole),
            self.checkpoint_items(self.abstract_state()),
        )

    def restored_state(self, items: Arrays, objective: Objective) -> TrainState:
        return TrainState(
            weights=items["weights"],
            optimizer=self.optimizer.from_items(items, self.abstract_state().optimizer),
            updates=items["counters"]["adam"],
            failures=items["counters"]["failures"],
            seed=jax.device_put(self.seed, self._whole),
            objective=objective,
        )

    def _start(self, weights: Weights, seed: Any, objective: Objective) -> TrainState:
        # A stream apart from that of the weights, and from those of dropout.
        key = jax.random.fold_in(jax.random.key(seed), np.uint32(2**32 - 1))
        weights = self.adapted.initial_adapters(key) | weights
        moments = self.optimizer.init({name: weights[name] for name in self.trained})
        return TrainState(weights, moments, jnp.int32(0), jnp.int32(0), seed, objective)

    def _lay_out(self) -> TrainState:
        """What an optimiser keeps under a weight's name, in its shape, lies as that weight does."""
        weights: Any = self.adapted.shardings(self.mesh)

        def of_moment(path: tuple, x: Any) -> NamedSharding:
            for name in (entry.key for entry in path if isinstance(entry, jax.tree_util.DictKey)):
                if name in weights and x.shape == self.adapted.shapes[name].shape:
                    return weights[name]
            return self._whole

        def of_constant(x: Any) -> NamedSharding:
            sharding: Any = getattr(x, "sharding", None)
            return sharding if getattr(sharding, "mesh", None) == self.mesh else self._whole

        moments = jax.tree.map_with_path(of_moment, self._shapes.optimizer)
        objective, whole = jax.tree.map(of_constant, self.objective), self._whole
        return TrainState(weights, moments, whole, whole, whole, objective)


def _trained(blueprint: Adapted, config: Config) -> list[str]:
    adapters = blueprint.adapters
    names = [name for name in blueprint.learned if name not in adapters]
    frozen = {*matching(config.train.freeze, names, "train.freeze"), *(names if adapters else ())}
    frozen -= set(matching(config.train.unfreeze, names, "train.unfreeze"))
    if not (trained := [name for name in names if name not in frozen] + adapters):
        raise UserError("train.freeze leaves nothing to train; narrow it, or add train.unfreeze")
    return trained


def with_trial(config: Config, rate: float, seed: int) -> Config:
    """`config` at another learning rate, and with `seed` for both the weights and the data."""
    return dataclasses.replace(
        config,
        optimizer=dataclasses.replace(config.optimizer, learning_rate=rate),
        train=dataclasses.replace(config.train, seed=seed),
        data=dataclasses.replace(config.data, seed=seed),
    )


def _squared_norm(x: jax.Array) -> jax.Array:
    return jnp.square(x).sum()


def _check_fits(config: Config, mesh: Mesh) -> None:
    rows, stretches = config.train.batch_size // config.train.microbatches, mesh.shape["sequence"]
    if rows % batch_shards(mesh):
        raise UserError(
            f"a microbatch of {rows} sequences cannot be split over mesh.data × mesh.fsdp = "
            f"{batch_shards(mesh)} devices; change train.batch_size or the mesh"
        )
    if config.length % stretches:
        raise UserError(f"mesh.sequence ({stretches}) must divide data.length; change one of them")
    for name in config.model.layer_names if stretches > 1 else ():
        mixers = kinds.with_inner(config.model.mixers[name])
        if not all(kinds.class_for(mixer).sequence_parallel for mixer in mixers):
            raise UserError(
                f"the mixer {name!r} needs the whole sequence on one device; set mesh.sequence=1"
            )
