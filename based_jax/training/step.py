"""One update of the weights."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from based_jax.config.schema import Config
from based_jax.data.batches import Batch
from based_jax.mesh import batch_shards
from based_jax.mixers.base import mixer_for
from based_jax.model.loss import IGNORED, token_losses
from based_jax.model.weights import Blueprint, Weights
from pallas_kernels.errors import UserError


class TrainState(NamedTuple):
    """The weights, Adam's moments, and the number of non-finite steps since the last good one."""

    weights: Weights
    adam: optax.ScaleByAdamState
    failures: Any


class Trainer:
    """The pure functions of training, for one config on one mesh."""

    def __init__(self, config: Config, mesh: Mesh) -> None:
        _check_fits(config, mesh)
        self.config, self.mesh = config, mesh
        self.blueprint = Blueprint(config.model)
        optimizer = config.optimizer
        self._adam = optax.scale_by_adam(optimizer.beta1, optimizer.beta2, optimizer.epsilon)
        weights: Any = self.blueprint.shardings(mesh)
        whole: Any = NamedSharding(mesh, PartitionSpec())
        self.shardings = TrainState(weights, optax.ScaleByAdamState(whole, weights, weights), whole)
        self.step = jax.jit(self._step, out_shardings=(self.shardings, whole), donate_argnums=0)

    def initial_state(self, weights: Weights | None = None) -> TrainState:
        """Drawn straight into its shards, unless `weights` are given."""
        if weights is None:
            draw = jax.jit(self.blueprint.initial_weights, out_shardings=self.shardings.weights)
            weights = draw(jax.random.key(self.config.train.seed))
        return jax.jit(self._start, out_shardings=self.shardings, donate_argnums=0)(weights)

    def abstract_state(self) -> TrainState:
        return jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            jax.eval_shape(self._start, self.blueprint.shapes),
            self.shardings,
        )

    def loss_and_gradient(
        self, weights: Weights, batch: Batch, step: Any = 0
    ) -> tuple[jax.Array, Weights]:
        """The mean loss over the batch's labels, accumulated over its microbatches."""
        settings, count = self.config.train, self.config.train.microbatches
        labels = jnp.maximum((batch.labels != IGNORED).sum(), 1)

        @jax.value_and_grad
        def share(weights: Weights, part: Batch, index: Any) -> jax.Array:
            model = self.blueprint.build(weights)
            key = jax.random.fold_in(jax.random.key(settings.seed), step * count + index)
            features, _ = model.hidden(
                part.tokens, segment_ids=part.segment_ids, remat=settings.remat, dropout_key=key
            )
            return token_losses(model, features, part.labels).sum() / labels

        if count == 1:
            return share(weights, batch, 0)
        # Row r joins part r % count, so that no row leaves its device.
        parts = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), batch)
        zero = jnp.zeros(()), optax.tree.zeros_like(weights)

        def add(total: Any, inputs: tuple) -> tuple[Any, None]:
            return optax.tree.add(total, share(weights, *inputs)), None

        return jax.lax.scan(add, zero, (parts, jnp.arange(count)))[0]

    def _start(self, weights: Weights) -> TrainState:
        return TrainState(weights, self._adam.init(weights), jnp.zeros((), jnp.int32))  # type: ignore

    def _step(self, state: TrainState, batch: Batch, rate: float) -> tuple[TrainState, dict]:
        config = self.config.optimizer
        loss, gradient = self.loss_and_gradient(state.weights, batch, state.adam.count)
        norm = optax.tree.norm(gradient)
        if config.clip_norm is not None:
            gradient = optax.tree.scale(jnp.minimum(1, config.clip_norm / norm), gradient)
        updates, adam = self._adam.update(gradient, state.adam)
        weights = {
            name: w - rate * (updates[name] + config.weight_decay * self._decayed(name) * w)
            for name, w in state.weights.items()
        }
        finite = jnp.isfinite(loss) & jnp.isfinite(norm)
        stepped = TrainState(weights, adam, jnp.zeros_like(state.failures))  # type: ignore[arg-type]
        skipped = state._replace(failures=state.failures + 1)
        state = optax.tree.where(finite, stepped, skipped)
        return state, {"loss": loss, "gradient_norm": norm, "failures": state.failures}

    def _decayed(self, name: str) -> bool:
        variable = self.blueprint.variables[name]
        return variable.get_metadata().get("decayed", not name.endswith("bias"))


def _check_fits(config: Config, mesh: Mesh) -> None:
    rows, stretches = config.train.batch_size // config.train.microbatches, mesh.shape["sequence"]
    if rows % batch_shards(mesh):
        raise UserError(
            f"a microbatch of {rows} sequences cannot be split over mesh.data × mesh.fsdp = "
            f"{batch_shards(mesh)} devices; change train.batch_size or the mesh"
        )
    if config.data.length % stretches:
        raise UserError(f"mesh.sequence ({stretches}) must divide data.length; change one of them")
    for name in config.model.layer_names if stretches > 1 else ():
        if not mixer_for(config.model.mixers[name]).sequence_parallel:
            raise UserError(
                f"the mixer {name!r} needs the whole sequence on one device; set mesh.sequence=1"
            )
