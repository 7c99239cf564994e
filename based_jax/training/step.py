"""One update of the weights."""

import copy
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from based_jax.common.token_ids import IGNORED
from based_jax.config.schema import Config
from based_jax.data.batches import Batch
from based_jax.mixers.base import mixer_for
from based_jax.model.loss import at_positions, summed_loss
from based_jax.model.weights import Blueprint, Weights
from based_jax.system.compiling import shared
from based_jax.system.mesh import batch_shards, make_mesh
from based_jax.training.optimizers import AdamW, Moment, Optimizer
from pallas_kernels.errors import UserError


class TrainState(NamedTuple):
    """`updates` counts the finite steps, and `failures` the others since the last finite one."""

    weights: Weights
    optimizer: Any
    updates: Any
    failures: Any
    seed: Any


class Trainer:
    """The pure functions of training, for one config on one mesh."""

    def __init__(self, config: Config, mesh: Mesh, optimizer: Optimizer | None = None) -> None:
        _check_fits(config, mesh)
        self.config, self.mesh = config, mesh
        self.blueprint = Blueprint(config.model)
        decayed = {name: self._decayed(name) for name in self.blueprint.shapes}
        self.optimizer = optimizer or AdamW(config.optimizer, decayed, config.model.repeats)
        weights: Any = self.blueprint.shardings(mesh)
        whole: Any = NamedSharding(mesh, PartitionSpec())
        moments = {"mean": weights, "variance": weights}
        self.shardings = TrainState(weights, moments, whole, whole, whole)
        self.step = jax.jit(self.update, out_shardings=(self.shardings, whole), donate_argnums=0)
        self._draw = jax.jit(self.blueprint.initial_weights, out_shardings=weights)
        self._begin = jax.jit(self._start, out_shardings=self.shardings, donate_argnums=0)

    def update(self, state: TrainState, batch: Batch, rate: Any) -> tuple[TrainState, dict]:
        """What `step` compiles. A step that is not finite changes only `failures`."""
        loss, gradient = self.loss_and_gradient(state.weights, batch, state.updates, state.seed)
        squared_norm = shared(_squared_norm, self.config.model.repeats)
        norm = jnp.sqrt(jnp.stack([squared_norm(g) for g in gradient.values()]).sum())
        finite = jnp.isfinite(loss) & jnp.isfinite(norm)
        now = Moment(state.updates, rate, norm, finite)
        weights, moments = self.optimizer.apply(state.weights, gradient, state.optimizer, now)
        failures = jnp.where(finite, 0, state.failures + 1)
        results = {"loss": loss, "gradient_norm": norm, "failures": failures}
        return TrainState(weights, moments, state.updates + finite, failures, state.seed), results

    def loss_and_gradient(
        self, weights: Weights, batch: Batch, step: Any = 0, seed: Any = 0
    ) -> tuple[jax.Array, Weights]:
        """The mean loss over the batch's labels, accumulated over its microbatches."""
        settings, count = self.config.train, self.config.train.microbatches
        labels = jnp.maximum((batch.labels != IGNORED).sum(), 1)

        @jax.value_and_grad
        def share(weights: Weights, part: Batch, index: Any) -> jax.Array:
            model = self.blueprint.build(weights)
            key = jax.random.fold_in(jax.random.key(seed), step * count + index)
            features, _ = model.hidden(
                part.tokens,
                segment_ids=part.segment_ids,
                remat=settings.remat,
                dropout_key=key,
                jit_blocks=True,
            )
            features = at_positions(features, part.positions)
            return summed_loss(model, features, part.labels) / labels

        if count == 1:
            return share(weights, batch, 0)
        # Row r joins part r % count, so that no row leaves its device.
        parts = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), batch)
        zero = jnp.zeros(()), optax.tree.zeros_like(weights)

        def add(total: Any, inputs: tuple) -> tuple[Any, None]:
            return optax.tree.add(total, share(weights, *inputs)), None

        return jax.lax.scan(add, zero, (parts, jnp.arange(count)))[0]

    def serving(self, config: Config) -> "Trainer":
        """A trainer for `config`, which keeps these compilations if only seeds and rate differ."""
        if with_trial(config, 0, 0) != with_trial(self.config, 0, 0):
            return Trainer(config, make_mesh(config.mesh))
        twin = copy.copy(self)
        twin.config = config
        return twin

    @property
    def seed(self) -> np.uint32:
        return np.uint32(self.config.train.seed)

    def initial_state(self, weights: Weights | None = None) -> TrainState:
        """Drawn straight into its shards, unless `weights` are given."""
        return self._begin(weights or self._draw(jax.random.key(self.config.train.seed)), self.seed)

    def abstract_state(self) -> TrainState:
        return jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            jax.eval_shape(self._start, self.blueprint.shapes, self.seed),
            self.shardings,
        )

    def _start(self, weights: Weights, seed: Any) -> TrainState:
        return TrainState(weights, self.optimizer.init(weights), jnp.int32(0), jnp.int32(0), seed)

    def _decayed(self, name: str) -> bool:
        marks = self.blueprint.variables[name].get_metadata()
        if self.config.optimizer.decay_all:
            return not marks.get("constant")
        return marks.get("decayed", not name.endswith("bias"))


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
        if not mixer_for(config.model.mixers[name]).sequence_parallel:
            raise UserError(
                f"the mixer {name!r} needs the whole sequence on one device; set mesh.sequence=1"
            )
