"""A model's weights as a flat dict of named arrays: what is trained, sharded and stored."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from based_jax.model.config import ModelConfig
from based_jax.model.language_model import LanguageModel, State
from based_jax.nn.axes import partition
from based_jax.nn.layers import Dense
from based_jax.nn.variables import is_sown, name_of, without_arrays
from based_jax.system.memory import tree_bytes
from pallas_kernels.errors import UserError

Weights = dict[str, jax.Array]


def variables_of(module: nnx.Module) -> dict[str, nnx.Variable]:
    """Every stored array with its metadata, under a name such as `blocks.0.mixer.query.kernel`."""
    flat = nnx.to_flat_state(nnx.state(module))
    return {
        name_of(path): leaf if isinstance(leaf, nnx.Variable) else nnx.Variable(leaf)
        for path, leaf in flat
        if not is_sown(leaf)
    }


def weights_of(module: nnx.Module) -> Weights:
    """Those that are not trained too. A random key is given as its bits, which can be stored."""
    return {name: key_bits(variable.get_value()) for name, variable in variables_of(module).items()}


def is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def key_bits(x: Any) -> Any:
    if not is_key(x):
        return x
    abstract = isinstance(x, jax.ShapeDtypeStruct)
    return jax.eval_shape(jax.random.key_data, x) if abstract else jax.random.key_data(x)


def as_kind_of(like: Any, x: Any) -> Any:
    """Undoes `key_bits`."""
    return jax.random.wrap_key_data(x, dtype=like.dtype) if is_key(like) else x


def matching(patterns: Iterable[str], names: Collection[str], key: str) -> list[str]:
    """The names that a pattern matches, or that lie under one that it does."""
    found = set()
    for pattern in patterns:
        hits = {n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")}
        if not hits:
            close = difflib.get_close_matches(pattern, names, n=3, cutoff=0)
            raise UserError(
                f"{key} has {pattern!r}, which matches none; some are {', '.join(close)}"
            )
        found |= hits
    return [name for name in names if name in found]


class Blueprint:
    """A model without its arrays. Making one allocates nothing, whatever the size."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.model = without_arrays(lambda: _checked(LanguageModel(config, rngs=nnx.Rngs(0))))
        self.variables = variables_of(self.model)
        self.shapes: dict[str, Any] = weights_of(self.model)

    @classmethod
    def of(cls, model: LanguageModel) -> "Blueprint":
        """Raises unless the model is what its config describes, since only that is stored."""
        if not isinstance(model, LanguageModel):
            raise UserError(f"the model must be a LanguageModel, not a {type(model).__name__}")
        blueprint = cls(model.config)
        if _outline(model) != _outline(blueprint.model):
            place = min(set(_outline(model)) ^ set(_outline(blueprint.model)))[0] or "its class"
            raise UserError(
                f"the model is not what its config describes, at {place}; change layers through "
                "the config or `replace_mixers`, and not by assignment"
            )
        return blueprint

    @property
    def learned(self) -> list[str]:
        """The names of the weights that training may change."""
        return [
            name
            for name, variable in self.variables.items()
            if isinstance(variable, nnx.Param) and not variable.get_metadata().get("constant")
        ]

    @property
    def projections(self) -> list[str]:
        """The names of the matrices that multiply activations inside the blocks."""
        nodes, learned = nnx.iter_graph(self.model), set(self.learned)
        paths = (path for path, node in nodes if isinstance(node, Dense | nnx.Linear))
        return [name for p in paths if (name := name_of((*p, "kernel"))) in learned]

    @property
    def parameters(self) -> int:
        return sum(self.shapes[name].size for name in self.learned)

    def state_shapes(self, length: int) -> State:
        """Those of one sequence's state. An empty state may be made of weights."""
        return jax.eval_shape(
            lambda weights: self.build(weights).init_state(1, length), self.shapes
        )

    def state_bytes(self, length: int) -> list[int]:
        """The arrays that decoding carries for one sequence: each layer's, then the rest."""
        state = self.state_shapes(length)
        return [tree_bytes(part) for part in (*state.layers, state.positions)]

    def shardings(self, mesh: Mesh) -> dict[str, NamedSharding]:
        return {
            name: NamedSharding(
                mesh, partition(v.shape, v.get_metadata().get("axes", ()), mesh.abstract_mesh)
            )
            for name, v in self.variables.items()
        }

    def placed(self, weights: Mapping[str, Any], mesh: Mesh) -> Weights:
        """In their stored types, and laid out on `mesh`."""
        typed = {name: weights[name].astype(like.dtype) for name, like in self.shapes.items()}
        return jax.device_put(typed, self.shardings(mesh))

    def abstract(self, mesh: Mesh) -> dict[str, Any]:
        return {
            name: jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)
            for (name, like), sharding in zip(
                self.shapes.items(), self.shardings(mesh).values(), strict=True
            )
        }

    def initial_weights(self, key: jax.Array) -> Weights:
        return weights_of(LanguageModel(self.config, rngs=nnx.Rngs(key)))

    def build(self, weights: Mapping[str, Any]) -> LanguageModel:
        """With any of Flax's own layers, such as `nnx.Dropout`, in their mode for evaluation."""
        model = self._filled(weights)
        model.eval()
        return model

    def _filled(self, weights: Mapping[str, Any]) -> LanguageModel:
        graph, state = nnx.split(self.model)
        filled = []
        for path, leaf in nnx.to_flat_state(state):
            name = name_of(path)
            value = as_kind_of(self.variables[name].get_value(), weights[name])
            filled.append((path, leaf.replace(value) if isinstance(leaf, nnx.Variable) else value))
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


def _checked(model: LanguageModel) -> LanguageModel:
    """Under `jit`, Flax takes a bare array for a setting, which could not be stored."""
    state = {path for path, _ in nnx.to_flat_state(nnx.state(model))}
    for path, node in nnx.iter_graph(model):
        for name, value in vars(node).items() if isinstance(node, nnx.Module) else ():
            if isinstance(value, jax.core.Tracer) and (*path, name) not in state:
                raise UserError(
                    f"{type(node).__name__}.{name} is a bare array; wrap it in nnx.Param to train "
                    "it, or in nnx.Variable to keep it as it is"
                )
    return model


def _outline(model: LanguageModel) -> list[tuple[str, Any]]:
    """Each module's class and each array's shape. A notebook may have defined a class again."""
    modules = ((path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Module))
    kinds = [(name_of(path), type(node).__qualname__) for path, node in modules]
    return sorted(kinds + [(name, str(x.shape)) for name, x in weights_of(model).items()])
