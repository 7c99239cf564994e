"""A user's own layers, optimiser and objective are known by their values on fixed inputs.

So comments, names, the mesh and library versions change nothing, and an edit counts wherever it
is made. The inputs come from an integer hash, which no release of JAX can alter.
"""

import ast
import contextlib
import functools
import hashlib
import pathlib
import sys
import sysconfig
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import ArrayLike

from based_jax.model.config import ModelConfig
from based_jax.model.language_model import LanguageModel
from based_jax.model.weights import weights_of
from based_jax.nn import kinds, variables
from based_jax.nn.parts import Parts
from based_jax.nn.settings import Affects
from based_jax.runs.identity import OWN_INITIALISER, OWN_PARTS, Contents, Fields, Work, probes_agree
from based_jax.testing.subject import new_subject, small_subject
from pallas_kernels.core.settings import probing

PROJECTIONS = 4
LONGEST = 2048
SHORT = 256
_NOT_THE_USERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
    *(path for name in ("based_jax", "pallas_kernels") for path in sys.modules[name].__path__),
)
_PROCESS = uuid.uuid4().hex


def of_layers(model: ModelConfig, length: int) -> Contents:
    """The outputs and gradients of the parts that are the user's, and how they draw weights."""
    found = {}
    model = model.with_kernels("auto")
    for name in dict.fromkeys(model.layer_names):
        if not kinds.is_built_in(config := model.mixers[name]):
            behaviour, initialiser = _of_mixer(config, model.width, min(length, LONGEST))
            found[f"mixer {name}"] = behaviour
            found[f"initialiser of {name}@{_generator()}"] = initialiser
    if model.has_own_parts:  # They may work together, so all are run, at a width that costs little.
        with probing():
            width = small_subject(model, SHORT, model.width).width
        behaviour, initialiser = _of_mixer(model, width, min(length, SHORT))
        found[OWN_PARTS] = behaviour
        found[f"{OWN_INITIALISER}@{_generator()}"] = initialiser
    return found


def of_trained_layers(model: ModelConfig) -> Contents:
    """`of_layers` for a model that has its weights, so that how they are drawn does not count."""
    found = of_layers(model, SHORT)
    return {key: probe for key, probe in found.items() if "@" not in key}


def of_input_model(model: ModelConfig, name: str) -> Contents:
    """What gives meaning to the weights of a teacher."""
    settings = {
        key: found.value
        for key, found in Work(model).settings.items()
        if found.affects is Affects.MODEL and ":" not in str(found.value)  # A class may move.
    }
    code = {f"{name}'s {key}": found for key, found in of_trained_layers(model).items()}
    return {f"{name}'s settings": settings, **code}


def of_weights(model: LanguageModel) -> Fields:
    """Weights that were drawn or merged on another device may differ in their last bits."""
    weights = [x for _, x in sorted(weights_of(model).items()) if _is_float(x)]
    # On this scale a matrix of small entries counts as much as a norm's gain.
    return probe([summary(jnp.arcsinh(1000 * jnp.float32(x)) for x in weights)])


def have_same_weights(first: LanguageModel, second: LanguageModel) -> bool:
    return probes_agree(of_weights(first), of_weights(second))


def _of_mixer(config: Any, width: int, length: int) -> tuple[Fields, Fields]:
    # The second row has two documents and padding.
    ids = np.ones((2, length), np.int32)
    ids[1, length // 2 :] = 2
    ids[1, length // 4] = 0

    def outputs(mixer: Any, x: jax.Array) -> jax.Array:
        found = [mixer(x[:1])[0]]
        with contextlib.suppress(Exception):  # One that refuses ids can still train without them.
            found.append(mixer(x, segment_ids=jnp.asarray(ids))[0])
        loss = variables.sown_loss(mixer)
        # Scaled up, since a loss is often sown with a small weight.
        return jnp.concatenate(found) + (0 if loss is None else jnp.arcsinh(100 * loss))

    def drawn_and_tried(x: jax.Array) -> tuple[list[jax.Array], jax.Array, Any]:
        mixer = new_subject(config, width, "float32", nnx.Rngs(0))
        drawn = [array for array in weights_of(mixer).values() if _is_float(array)]
        for index, (_, variable) in enumerate(variables.by_path(mixer).items()):
            if isinstance(variable, nnx.Param):
                like = variable.get_value()
                variable.set_value(weight(like.shape, like.dtype, None, index))
        graph, params, *rest = nnx.split(mixer, nnx.Param, ...)
        y, pull_back = jax.vjp(
            lambda params, x: outputs(nnx.merge(graph, params, *rest, copy=True), x), params, x
        )
        return drawn, y, pull_back(noise(y.shape, 1).astype(y.dtype))

    x = noise((2, length, width), 0)
    program, notes = compiled(drawn_and_tried, x)
    drawn, y, gradients = program(x)
    behaviour = probe([summary([y]), summary(jax.tree.leaves(gradients))]) | notes
    return behaviour, probe([summary(drawn)])


def probe(rows: list[np.ndarray], mesh: Mesh | None = None) -> Fields:
    setting = jax.__version__, jax.devices()[0].device_kind, mesh and mesh.abstract_mesh
    values = [[float(f"{x:.7g}") for x in row] for row in rows]
    return {"values": values, "setting": _digest(str(setting))}


def compiled(function: Callable[..., Any], *args: Any, **options: Any) -> tuple[Any, Fields]:
    """With XLA's kernels and full precision, and with what a probe notes of the code."""
    with (
        probing(),
        jax.default_matmul_precision("highest"),
        variables.sowing_quietly(),
        _files_that_run() as files,
    ):
        traced = jax.jit(function, **options).trace(*args)
    sources = {_digest(_PROCESS + file): _source_digest(file) for file in sorted(files)}
    return traced.lower().compile(), {"16_bit": "f16[" in str(traced.jaxpr), "sources": sources}


@contextlib.contextmanager
def _files_that_run() -> Iterator[set[str]]:
    """Python goes on running a module's old code after its file is edited, so values miss that.

    The files' digests are kept under names that only this process can make again.
    """
    seen: set[str] = set()
    files: set[str] = set()
    previous = sys.getprofile()
    sys.setprofile(lambda frame, event, arg: seen.add(frame.f_code.co_filename))
    try:
        yield files
    finally:
        sys.setprofile(previous)
    script = getattr(sys.modules["__main__"], "__file__", None)  # It holds the call too.
    for file in seen - {script}:
        if file.endswith(".py") and not file.startswith(_NOT_THE_USERS):
            files.add(file)


def _source_digest(file: str) -> str:
    try:
        return _digest(ast.dump(ast.parse(pathlib.Path(file).read_bytes())))
    except (OSError, SyntaxError):
        return ""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


@functools.cache
def _generator() -> str:
    """Changes if JAX, Flax or we come to draw weights otherwise, which is no edit of the user's."""

    def draw() -> list[jax.Array]:
        parts = Parts(2, jnp.float32, 0.02, nnx.Rngs(0))
        layers: list[Any] = [nnx.Linear(2, 2, rngs=parts.rngs), parts.project(2), parts.conv(2, 2)]
        return [layer.kernel[0, 0] for layer in layers]

    return _digest(" ".join(f"{x:.4f}" for x in jax.jit(draw)()))


def summary(arrays: Iterable[jax.Array]) -> np.ndarray:
    """Their size and a few projections, in which each array counts by its root mean square."""
    each = [sums(x, index) for index, x in enumerate(arrays)]
    return row(
        sum((np.asarray(x.addressable_data(0), float) for x in each), np.zeros(1 + PROJECTIONS))
    )


def row(total: np.ndarray) -> np.ndarray:
    """From a total of `sums`."""
    return np.nan_to_num([total[0] ** 0.5, *total[1:]])


@jax.jit
def sums(x: jax.Array, seed: int) -> jax.Array:
    """Its mean square, and its projections. It is compiled for each shape, and not each array."""
    x = jnp.nan_to_num(jnp.float32(x), posinf=0, neginf=0) / max(1, x.size) ** 0.5
    bits = _bits(x.shape, seed)
    projections = (jnp.where(bits >> place & 1, x, -x).sum() for place in range(PROJECTIONS))
    return jnp.stack([jnp.square(x).sum(), *projections])


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def weight(shape: tuple[int, ...], dtype: Any, sharding: Any, seed: ArrayLike) -> jax.Array:
    """A matrix keeps the size of what it multiplies. A gain or a gate lies between 0 and 1."""
    x = noise(shape, seed)
    x = (x / shape[0] ** 0.5 if len(shape) > 1 else 0.5 + 0.25 * x).astype(dtype)
    return x if sharding is None else jax.lax.with_sharding_constraint(x, sharding)


@functools.partial(jax.jit, static_argnums=0)
def noise(shape: tuple[int, ...], seed: ArrayLike) -> jax.Array:
    """Uniform, with a variance of 1."""
    return (jnp.float32(_bits(shape, seed) >> 8) / 2**23 - 1) * 3**0.5


def _bits(shape: tuple[int, ...], seed: ArrayLike) -> jax.Array:
    """MurmurHash3's finaliser, of the seed and each entry's place."""
    bits = jnp.full(shape, jnp.uint32(seed) + 1)
    for axis in range(len(shape)):
        bits = bits * np.uint32(0x9E3779B1) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return bits


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)
