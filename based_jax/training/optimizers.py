"""From a gradient to new weights, by any Optax transformation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from based_jax.config.schema import OptimizerConfig
from based_jax.model.lora import Adapted
from based_jax.model.weights import Weights, as_kind_of, is_key, key_bits
from based_jax.model.widths import wide_matrices
from based_jax.runs.checksums import Arrays
from based_jax.system.compiling import shared
from pallas_kernels.errors import UserError

# AdamW's updates have about this root mean square (Liu et al., 2025).
MUON_RMS = 0.2
# The rate at which a function of the rate is known by its values.
PROBED_RATE = 0.01
Paces = Mapping[str, float]
"""Under `base_width`, what multiplies the updates of some weights."""


class Moment(NamedTuple):
    """A step's scalars. `count` is the number of updates before it."""

    count: Any
    rate: Any
    loss: Any
    norm: Any
    finite: Any


class Optimizer:
    """Applies what `at_rate` gives. A step that is not finite changes nothing."""

    def __init__(self, at_rate: Callable[[Any], optax.GradientTransformation]) -> None:
        self._at_rate = at_rate

    def init(self, weights: Weights) -> Any:
        # With no weak types, so that a restored state computes as a fresh one does.
        state = self._at_rate(0.0).init(weights)
        return jax.tree.map(lambda x: x if is_key(x) else jnp.array(x, jnp.result_type(x)), state)

    def apply(self, weights: Any, gradient: Any, state: Any, now: Moment, loss_at: Any) -> tuple:
        """`loss_at(weights)` serves a line search."""
        update = optax.with_extra_args_support(self._at_rate(now.rate)).update
        extras = {"value": now.loss, "grad": gradient, "value_fn": loss_at}
        updates, new = update(gradient, state, weights, **extras)

        def kept(new: Any, old: jax.Array) -> jax.Array:
            return jnp.where(now.finite, new if is_key(old) else jnp.asarray(new, old.dtype), old)

        return jax.tree.map(kept, (optax.apply_updates(weights, updates), new), (weights, state))

    def averaged(self, state: Any, weights: Weights) -> Weights:
        """What a schedule-free optimiser is to be scored on. For any other it is empty."""
        kind = optax.contrib.ScheduleFreeState
        found: Weights = {}
        for node in jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind)):
            if isinstance(node, kind):  # In a partition it has only some of the weights.
                own = {name: z for name, z in node.z.items() if isinstance(z, jax.Array)}
                stepped = {name: weights[name] for name in own}
                found |= optax.contrib.schedule_free_eval_params(node._replace(z=own), stepped)
        return found and weights | found

    def items(self, state: Any) -> Arrays:
        """The state for a checkpoint: flat, to keep libraries' classes out of the format."""
        leaves = jax.tree.leaves_with_path(state)
        arrays = {_name(path): key_bits(x) for path, x in leaves if x.size}
        return {"optimizer": arrays} if arrays else {}

    def from_items(self, items: Arrays, like: Any) -> Any:
        def leaf(path: tuple, x: Any) -> jax.Array:
            if not x.size:
                return jnp.zeros(x.shape, x.dtype, device=x.sharding)
            return as_kind_of(x, items["optimizer"][_name(path)])

        return jax.tree.map_with_path(leaf, like)


class AdamW(Optimizer):
    """Optax's, a weight at a time, so that layers of one shape share one compiled update."""

    def __init__(
        self, config: OptimizerConfig, decayed: Mapping[str, bool], paces: Paces, calls: int
    ) -> None:
        self._config, self._decayed, self._paces, self._calls = config, decayed, paces, calls

    def init(self, weights: Weights) -> Any:
        return {moment: optax.tree.zeros_like(weights) for moment in ("mean", "variance")}

    def apply(self, weights: Any, gradient: Any, state: Any, now: Moment, loss_at: Any) -> tuple:
        update, new, mean, variance = shared(self._one, self._calls), {}, {}, {}
        limit = self._config.clip_norm
        scale = 1.0 if limit is None else jnp.minimum(1, limit / now.norm)
        for name, weight in weights.items():
            old = weight, state["mean"][name], state["variance"][name]
            decay = self._config.weight_decay * self._decayed[name]
            factors = scale, decay, self._paces.get(name)
            new[name], mean[name], variance[name] = update(old, gradient[name], factors, now)
        return new, {"mean": mean, "variance": variance}

    def items(self, state: Any) -> Arrays:
        return state

    def from_items(self, items: Arrays, like: Any) -> Any:
        return {moment: {name: items[moment][name] for name in like[moment]} for moment in like}

    def _one(self, old: tuple, gradient: jax.Array, factors: tuple, now: Moment) -> tuple:
        config, (weight, *moments), (scale, decay, pace) = self._config, old, factors
        adam: Any = optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)
        direction, new = adam.update(scale * gradient, optax.ScaleByAdamState(now.count, *moments))
        direction = direction if pace is None else pace * direction
        stepped = weight - now.rate * (direction + decay * weight), new.mu, new.nu
        return optax.tree.where(now.finite, stepped, old)


def from_config(config: OptimizerConfig, blueprint: Adapted, trained: Sequence[str]) -> Optimizer:
    def is_decayed(name: str) -> bool:
        marks = blueprint.variables[name].get_metadata()
        return config.decay_all or marks.get("decayed", not name.endswith("bias"))

    decayed = {name: is_decayed(name) for name in trained}
    if config.kind == "adamw":
        return AdamW(config, decayed, _paces(blueprint), blueprint.config.repeats)
    matrices = {*blueprint.projections, *blueprint.adapters}
    labels = {name: "muon" if name in matrices else "adam" for name in trained}
    # An orthogonal matrix's entries have a root mean square of 1/√(its longer side).
    to_rms = optax.stateless_with_tree_map(lambda u, _: u * MUON_RMS * max(u.shape) ** 0.5)
    rows_and_columns = optax.contrib.MuonDimensionNumbers()
    muon = optax.contrib.scale_by_muon(
        beta=config.momentum,
        weight_dimension_numbers=lambda weights: jax.tree.map(lambda _: rows_and_columns, weights),
    )
    rules = {
        "muon": optax.chain(muon, to_rms),
        "adam": optax.scale_by_adam(config.beta1, config.beta2, config.epsilon),
    }
    clip = optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()
    decay = optax.add_decayed_weights(config.weight_decay, decayed)
    # An orthogonal update's reach grows only with the root of the width.
    paces = {name: x**0.5 if name in matrices else x for name, x in _paces(blueprint).items()}
    direction = optax.chain(clip, _paced(optax.partition(rules, labels), paces), decay)  # type: ignore[arg-type]
    return Optimizer(lambda rate: optax.chain(direction, optax.scale(-rate)))


def from_optax(given: Any, blueprint: Adapted) -> Optimizer:
    """A user's own: one with its rate inside, or a function of the rate that the config schedules.

    Under `base_width` its updates are slowed as Adam's would be.
    """
    paces = _paces(blueprint)
    if _is_transformation(given):
        return Optimizer(lambda rate: _paced(given, paces))
    if not (callable(given) and _is_transformation(given(PROBED_RATE))):
        raise UserError(
            "the optimizer must be an Optax transformation, such as optax.adam(1e-3), or a "
            f"function from a rate to one, such as optax.adam; not {given!r}"
        )
    return Optimizer(lambda rate: _paced(given(rate), paces))


def has_own_rate(given: Any) -> bool:
    return given is not None and _is_transformation(given)


def _is_transformation(given: Any) -> bool:
    return all(callable(getattr(given, name, None)) for name in ("init", "update"))


def _paces(blueprint: Adapted) -> Paces:
    widening = blueprint.config.widening
    return {} if widening == 1 else dict.fromkeys(wide_matrices(blueprint.model), 1 / widening)


def _paced(inner: optax.GradientTransformation, paces: Paces) -> optax.GradientTransformation:
    """With the same state, so that checkpoints do not depend on it."""

    def update(gradient: Any, state: Any, weights: Any = None, **extras: Any) -> tuple:
        updates, state = optax.with_extra_args_support(inner).update(
            gradient, state, weights, **extras
        )
        return {name: paces.get(name, 1) * x for name, x in updates.items()}, state  # type: ignore[union-attr]

    return optax.GradientTransformationExtraArgs(inner.init, update) if paces else inner  # type: ignore[arg-type]


def _name(path: tuple) -> str:
    """Orbax takes a name for a file's, so it has no slash."""
    return jax.tree_util.keystr(path, simple=True, separator=":").replace("/", ":") or "state"
