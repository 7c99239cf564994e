"""LoRA: a matrix W stays as it is, and W + (α / r) A B is used in its place."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from based_jax.model.config import ModelConfig
from based_jax.model.language_model import LanguageModel
from based_jax.model.weights import Blueprint, Weights, matching
from based_jax.nn import checks
from based_jax.nn.layers import Dense, precision_for
from based_jax.nn.variables import name_of
from pallas_kernels.errors import UserError

SIDES = "lora_a", "lora_b"


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoraConfig:
    """Low-rank adapters. Every other weight is frozen, but for `train.unfreeze`.

    Attributes:
        rank: r, the width of an adapter.
        alpha: α. An adapter's product is multiplied by α / r.
        targets: patterns of the matrices to adapt, among the projections, `embedding` and `head`.
    """

    rank: int = 8
    alpha: float = 16.0
    targets: tuple[str, ...] = ("blocks",)

    def __post_init__(self) -> None:
        checks.at_least(1, self, "rank")
        checks.at_least(1e-30, self, "alpha")
        if not self.targets:
            raise UserError("targets must list a pattern, such as blocks.*.mixer")


class Adapted(Blueprint):
    """A blueprint whose weights include the adapters, as `NAME.lora_a` and `NAME.lora_b`.

    With no `lora` it has none.
    """

    def __init__(self, config: ModelConfig, lora: LoraConfig | None) -> None:
        super().__init__(config)
        self.targets: list[str] = []
        if lora is None:
            return
        matrices = self.projections + [n for n in ("embedding", "head") if n in self.shapes]
        self.targets = matching(lora.targets, matrices, "lora.targets")
        self._scale = lora.alpha / lora.rank
        for name in self.targets:
            rows, columns = self.shapes[name].shape
            first, second = self.variables[name].get_metadata().get("axes", (None, None))
            forms = ((rows, lora.rank), (first, None)), ((lora.rank, columns), (None, second))
            for side, (shape, axes) in zip(SIDES, forms, strict=True):
                self.shapes[f"{name}.{side}"] = like = jax.ShapeDtypeStruct(shape, jnp.float32)
                self.variables[f"{name}.{side}"] = nnx.Param(like, axes=axes)

    @property
    def adapters(self) -> list[str]:
        return [f"{name}.{side}" for name in self.targets for side in SIDES]

    def initial_adapters(self, key: jax.Array) -> Weights:
        """A is uniform within 1/√rows and B is zero, so the model starts as it was."""
        drawn = {}
        for index, name in enumerate(self.targets):
            a, b = (self.shapes[f"{name}.{side}"].shape for side in SIDES)
            bound, own = a[0] ** -0.5, jax.random.fold_in(key, index)
            drawn[f"{name}.lora_a"] = jax.random.uniform(own, a, jnp.float32, -bound, bound)
            drawn[f"{name}.lora_b"] = jnp.zeros(b, jnp.float32)
        return drawn

    def build(self, weights: Mapping[str, Any]) -> LanguageModel:
        """An ordinary model, with the adapters merged into its matrices."""
        return super().build(self._merged(weights, self.targets))

    def build_apart(self, weights: Mapping[str, Any]) -> LanguageModel:
        """The same function, for training. No gradient the size of a `Dense` is then formed."""
        nodes = {name_of((*path, "kernel")): n for path, n in nnx.iter_graph(self.model)}
        apart = [name for name in self.targets if type(nodes.get(name)) is Dense]
        model = self._filled(self._merged(weights, [n for n in self.targets if n not in apart]))
        for path, dense in list(nnx.iter_graph(model)) if apart else ():
            if (name := name_of((*path, "kernel"))) in apart:
                dense.__class__ = _DenseWithAdapter
                dense.a = nnx.Param(weights[f"{name}.lora_a"])
                dense.b = nnx.Param(self._scale * weights[f"{name}.lora_b"])
        return model

    def _merged(self, weights: Mapping[str, Any], names: list[str]) -> Weights:
        merged = dict(weights)
        for name in names:
            a, b = (weights[f"{name}.{side}"] for side in SIDES)
            merged[name] = _merge(weights[name], a, b, self._scale)
        return merged


@jax.jit
def _merge(matrix: jax.Array, a: jax.Array, b: jax.Array, scale: float) -> jax.Array:
    return matrix + scale * jnp.matmul(a, b, precision="highest")


class _DenseWithAdapter(Dense):
    a: nnx.Param
    b: nnx.Param

    def __call__(self, x: jax.Array) -> jax.Array:
        low = x.astype(self.dtype)
        for side in self.a, self.b:
            low = jnp.matmul(low, side[...].astype(self.dtype), precision=precision_for(self.dtype))
        return super().__call__(x) + low
