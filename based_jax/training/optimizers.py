"""From a gradient to new weights, by any Optax transformation."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from based_jax.config.schema import OptimizerConfig
from based_jax.model.weights import Weights
from based_jax.system.compiling import shared


class Moment(NamedTuple):
    """A step's scalars. `count` is the number of updates before it."""

    count: Any
    rate: Any
    norm: Any
    finite: Any


class Optimizer:
    """Applies what `at_rate` gives. A step that is not finite changes nothing."""

    def __init__(self, at_rate: Callable[[Any], optax.GradientTransformation]) -> None:
        self._at_rate = at_rate

    def init(self, weights: Weights) -> Any:
        return self._at_rate(0.0).init(weights)

    def apply(self, weights: Any, gradient: Any, state: Any, now: Moment) -> tuple:
        updates, new = self._at_rate(now.rate).update(gradient, state, weights)
        stepped = optax.apply_updates(weights, updates), new
        return optax.tree.where(now.finite, stepped, (weights, state))


class AdamW(Optimizer):
    """Optax's, a weight at a time, so that layers of one shape share one compiled update."""

    def __init__(self, config: OptimizerConfig, decayed: Mapping[str, bool], calls: int) -> None:
        self._config, self._decayed, self._calls = config, decayed, calls

    def init(self, weights: Weights) -> Any:
        return {moment: optax.tree.zeros_like(weights) for moment in ("mean", "variance")}

    def apply(self, weights: Any, gradient: Any, state: Any, now: Moment) -> tuple:
        update, new, mean, variance = shared(self._one, self._calls), {}, {}, {}
        for name, weight in weights.items():
            old = weight, state["mean"][name], state["variance"][name]
            decay = self._config.weight_decay * self._decayed[name]
            new[name], mean[name], variance[name] = update(old, gradient[name], decay, now)
        return new, {"mean": mean, "variance": variance}

    def _one(self, old: tuple, gradient: jax.Array, decay: Any, now: Moment) -> tuple:
        config, (weight, *moments) = self._config, old
        adam: Any = optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)
        scale = 1.0 if config.clip_norm is None else jnp.minimum(1, config.clip_norm / now.norm)
        direction, new = adam.update(scale * gradient, optax.ScaleByAdamState(now.count, *moments))
        stepped = weight - now.rate * (direction + decay * weight), new.mu, new.nu
        return optax.tree.where(now.finite, stepped, old)
