"""A model's weights as a flat dict of named arrays: what is trained, sharded and stored."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from based_jax.model.config import ModelConfig
from based_jax.model.language_model import LanguageModel
from based_jax.nn.axes import partition
from pallas_kernels.errors import UserError

Weights = dict[str, jax.Array]


def variables_of(module: nnx.Module) -> dict[str, nnx.Variable]:
    """Every weight with its metadata, under a name such as `blocks.0.mixer.query.kernel`."""
    flat = nnx.to_flat_state(nnx.state(module))
    return {".".join(map(str, path)): variable for path, variable in flat}


def weights_of(module: nnx.Module) -> Weights:
    return {name: variable.get_value() for name, variable in variables_of(module).items()}


class Blueprint:
    """A model without its arrays. Making one allocates nothing, whatever the size."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.model = nnx.eval_shape(lambda: LanguageModel(config, rngs=nnx.Rngs(0)))
        self.variables = variables_of(self.model)
        self.shapes: dict[str, Any] = weights_of(self.model)

    @property
    def parameters(self) -> int:
        learned = (n for n, v in self.variables.items() if not v.get_metadata().get("constant"))
        return sum(self.shapes[name].size for name in learned)

    def state_bytes(self, length: int) -> list[int]:
        """The arrays that decoding carries for one sequence: each layer's, then the rest."""
        state = jax.eval_shape(lambda: self.model.init_state(1, length))
        parts = [*state.layers, state.positions]
        return [sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(s)) for s in parts]

    def shardings(self, mesh: Mesh) -> dict[str, NamedSharding]:
        return {
            name: NamedSharding(
                mesh, partition(v.shape, v.get_metadata().get("axes", ()), mesh.abstract_mesh)
            )
            for name, v in self.variables.items()
        }

    def initial_weights(self, key: jax.Array) -> Weights:
        return weights_of(LanguageModel(self.config, rngs=nnx.Rngs(key)))

    def build(self, weights: Mapping[str, Any]) -> LanguageModel:
        graph, state = nnx.split(self.model)
        filled = [
            (path, variable.replace(weights[".".join(map(str, path))]))
            for path, variable in nnx.to_flat_state(state)
        ]
        return nnx.merge(graph, nnx.from_flat_state(filled))

    def check(self, weights: Mapping[str, Any], source: object) -> None:
        """Raises unless `weights` has exactly this model's names and shapes."""
        for problem, names in (
            ("lacks", self.shapes.keys() - weights.keys()),
            ("has the unknown", weights.keys() - self.shapes.keys()),
        ):
            if names:
                raise UserError(f"{source} {problem} weight {min(names)}; check its config")
        for name, wanted in self.shapes.items():
            if weights[name].shape != wanted.shape:
                raise UserError(
                    f"{source} has {name} of shape {weights[name].shape}, "
                    f"but its config implies {wanted.shape}"
                )
