"""The mixer or model under test: a small one, as a pure function of weights that hide no path."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from based_jax.mixers.base import Mixer, mixer_for
from based_jax.model.config import ModelConfig
from based_jax.model.stack import Stack
from based_jax.nn import kinds, variables
from based_jax.system.memory import tree_bytes
from based_jax.system.mesh import MeshConfig
from pallas_kernels.core.settings import probing

LEAST_WIDTH, LEAST_HEAD_WIDTH, MOST_WIDTH = 16, 4, 8192
# How much of the noise goes to weights that start near zero, and how much to the others. A decay
# that is pushed past 1 would overflow, so each pair is tried only if those before it run wild.
NOISE_LEVELS = ((1, 1), (1, 0.2), (1, 0), (0.3, 0.03), (0.3, 0), (0.03, 0), (0, 0))
Arrays = dict[str, Any]


class Subject:
    """A mixer, or a model's layers, without the arrays. Making one traces it, and compiles nothing.

    Attributes:
        has_modes: whether it holds layers of Flax's that work otherwise in training.
    """

    def __init__(
        self, config: Any, width: int, dtype: str = "float32", training: bool = False
    ) -> None:
        self.config, self.width, self.dtype = config, width, dtype
        module, graphs = variables.without_arrays(lambda: self._new(0)), []
        for set_mode in module.eval, module.train:
            set_mode()
            graph, state = nnx.split(module)
            graphs.append(graph)
        self._graph, self.has_modes = graphs[training], graphs[0] != graphs[1]
        self.shapes = _named(state)
        self._tree: Any = jax.tree.structure(state)
        learned = {
            _name(path)
            for path, variable in jax.tree.leaves_with_path(state, _is_variable)
            if isinstance(variable, nnx.Param) and not variable.get_metadata().get("constant")
        }
        self.weights = [
            name
            for name, array in self.shapes.items()
            if name in learned and jnp.issubdtype(array.dtype, jnp.inexact)
        ]

    def noise(self) -> Arrays:
        """Large enough for every path to matter, while a projection keeps its input's size."""
        rng, shapes = np.random.default_rng(0), {n: self.shapes[n].shape for n in self.weights}
        return {
            name: np.float32(rng.standard_normal(shape) * max((16, *shape[-2:-1])) ** -0.5)
            for name, shape in shapes.items()
        }

    def arrays(self, seed: Any, noise: Arrays, level: Any) -> Arrays:
        """Its initial arrays, with noise on the weights alone."""
        arrays = _named(nnx.state(self._new(seed)))
        for name in self.weights:
            weight = arrays[name]
            share = jnp.where(abs(weight).mean() < 0.1, level[0], level[1])
            arrays[name] = (weight + share * noise[name]).astype(weight.dtype)
        return arrays

    def mixer(self, arrays: Arrays) -> Mixer:
        """A new one for each call, since a mixer may write to its variables."""
        return nnx.merge(self._graph, self._tree.unflatten(arrays[name] for name in self.shapes))

    def call(self, arrays: Arrays, x: Any, state: Any = None, ids: Any = None) -> Any:
        with variables.sowing_quietly():
            return self.mixer(arrays)(x, state=state, segment_ids=ids)

    def sown_loss(self, arrays: Arrays, x: Any, ids: Any) -> jax.Array | None:
        with variables.sowing_quietly():
            (mixer := self.mixer(arrays))(x, segment_ids=ids)
        return variables.sown_loss(mixer)

    def trace(self, batch: int, length: int) -> Any:
        """The shapes of what one plain pass returns."""
        x = jax.ShapeDtypeStruct((batch, length, self.width), jnp.float32)
        return jax.eval_shape(self.call, self.shapes, x)

    def state_shapes(self, batch: int, length: int) -> Any:
        return jax.eval_shape(lambda a: self.mixer(a).init_state(batch, length), self.shapes)

    def state_bytes(self, length: int) -> int:
        return tree_bytes(self.state_shapes(1, length))

    def _new(self, seed: Any) -> Mixer:
        return new_subject(self.config, self.width, self.dtype, nnx.Rngs(jax.random.key(seed)))


def new_subject(config: Any, width: int, dtype: str, rngs: nnx.Rngs) -> Any:
    """From a mixer's config or a model's. A model's MLPs narrow with it."""
    if not isinstance(config, ModelConfig):
        return mixer_for(config)(width, config, dtype=dtype, output_std=0.02, rngs=rngs)
    if width != config.width:
        own = {n: dataclasses.replace(x, mlp_width=None) for n, x in config.per_layer.items()}
        config = dataclasses.replace(
            config, width=width, base_width=None, mlp_width=None, per_layer=own
        )
    return Stack(dataclasses.replace(config, dtype=dtype), rngs=rngs)  # type: ignore[arg-type]


def name_of(config: Any) -> str:
    return "The model" if isinstance(config, ModelConfig) else mixer_for(config).__name__


def small_subject(
    config: Any, length: int, known_width: int | None = None, training: bool = False
) -> Subject:
    """At the least width at which it runs. If there is none, what went wrong at the first."""
    widths, errors = _widths(config), []
    if known_width:
        widths = [*itertools.takewhile(lambda width: width < known_width, widths), known_width]
    built = None
    for width in widths:
        try:
            subject = Subject(config, width, training=training)
            built = built or subject
            if subject.trace(1, length)[0].shape == (1, length, width):
                return subject
        except Exception as error:
            errors.append(error)
    if built is None:
        raise errors[0]
    return built  # The checks will say what is wrong with calling it.


def _widths(config: Any) -> list[int]:
    """Likely widths, best first. A head of one or two channels could hide a fault."""
    parts = [config]
    if isinstance(config, ModelConfig):
        parts = [*(config.mixers[n] for n in config.layer_names), *config.parts_around_mixers()]
    fields = [item for part in parts for inner in kinds.with_inner(part) for item in _fields(inner)]
    sizes = {n for _, n in fields}
    heads = {n for name, n in fields if name.endswith("heads")}
    least = max([LEAST_WIDTH, *(LEAST_HEAD_WIDTH * n for n in heads)])
    factors = {1, 3, 5, math.lcm(*heads), *sizes, *(a * b for a in heads for b in sizes)}
    widths = {n << shift for n in factors for shift in range(14)}
    return sorted((w for w in widths if w <= MOST_WIDTH), key=lambda w: (w < least, w))


def _fields(config: Any) -> list[tuple[str, int]]:
    values = ((name, getattr(config, name)) for name in getattr(config, "__dataclass_fields__", ()))
    return [(name, n) for name, n in values if type(n) is int and n > 0]


def tame_level(outputs: Callable[[np.ndarray, np.ndarray], Any], x: np.ndarray) -> np.ndarray:
    """The most noise under which `outputs(level, x)` neither blows up nor magnifies rounding."""
    levels, finite = np.array(NOISE_LEVELS, np.float32), []
    for level in levels:
        y, again = (np.asarray(outputs(level, z), np.float64) for z in (x, jittered(x, 0)))
        if np.isfinite([y, again]).all():
            finite.append(level)
            size, start = abs(y).max(), abs(y[..., :16, :]).max()
            if size <= 1e3 * start and abs(y - again).max() <= 1e-4 * size:
                return level
    return [*finite, levels[-1]][0]


def jittered(x: np.ndarray, seed: int) -> np.ndarray:
    """`x`, as other rounding might have left it."""
    return x + x * (3e-7 * normal(100 + seed, *x.shape))


def normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@contextlib.contextmanager
def on_one_device() -> Iterator[None]:
    """Leaves any mesh for one device of this host, where float32 products are not rounded."""
    names = tuple(field.name for field in dataclasses.fields(MeshConfig))
    device = jax.config.jax_default_device
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    mesh = Mesh(np.full((1,) * len(names), device), names)
    with (
        jax.set_mesh(mesh),
        jax.default_matmul_precision("highest"),
        jax.enable_x64(False),
        probing(),
    ):
        yield


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _named(state: Any) -> Arrays:
    """Every array, under its variable's name."""
    arrays = {}
    for path, variable in jax.tree.leaves_with_path(state, _is_variable):
        leaves = jax.tree.leaves(variable)
        for index, leaf in enumerate(leaves):
            arrays[_name(path) + (f"[{index}]" if len(leaves) > 1 else "")] = leaf
    return arrays
