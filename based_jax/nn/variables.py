"""What a call leaves on a module: the variables that it sets, and the values that it sows.

A module that passes through `jit` or `checkpoint` is a copy, so its changes are carried back here.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import errors, nnx
from flax.core.spmd import get_logical_axis_rules

from based_jax.nn.axes import RULES
from pallas_kernels.errors import UserError

Changes = dict[tuple, nnx.Variable]
"""Variables by their paths in a module."""
T = TypeVar("T")


class Loss(nnx.Intermediate):
    """Training adds whatever is sown as this to the loss: `self.sow(nn.Loss, "balance", x)`."""


def without_arrays(make: Callable[[], T]) -> T:
    """`nnx.eval_shape`, which under a mesh would look there for our logical axes."""
    with nnx.logical_axis_rules([*dict.fromkeys(RULES).items(), *get_logical_axis_rules()]):
        return nnx.eval_shape(make)


def on_a_copy(function: Callable[[Any], T], module: nnx.Module) -> tuple[T, Changes]:
    """`function(module)`, which may write to it under any transformation, and what it wrote."""
    twin = jax.tree.map(lambda x: x, module)
    with sowing_quietly():
        result = function(twin)
    return result, changes(module, twin)


@contextlib.contextmanager
def sowing_quietly() -> Iterator[None]:
    """Flax would have `nnx.capture` around a call, which needs every sown type named beforehand."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Using 'Module\.sow", DeprecationWarning)
        yield


def changes(before: Any, after: nnx.Module) -> Changes:
    old = by_path(before)

    def arrays(variable: nnx.Variable | None) -> list[int] | None:
        return None if variable is None else [id(x) for x in jax.tree.leaves(variable)]

    return {path: x for path, x in by_path(after).items() if arrays(x) != arrays(old.get(path))}


def write(module: nnx.Module, changes: Changes) -> None:
    """A module that a transformed function only closes over cannot change, and stays as it is."""
    own = by_path(module) if changes else {}
    with contextlib.suppress(errors.TraceContextError):
        for path, variable in changes.items():
            if path in own:
                own[path].set_value(variable.get_value())
            else:
                owner = functools.reduce(_child, path[:-1], module)
                setattr(owner, path[-1], type(variable)(variable.get_value(), sown=True))


def is_sown(variable: Any) -> bool:
    """Whether a call made it, so that it is no weight."""
    return isinstance(variable, nnx.Variable) and variable.get_metadata().get("sown", False)


def sown_loss(module: nnx.Module) -> jax.Array | None:
    """The sum of every `Loss` in it, or None if it has none."""
    terms = []
    for path, variable in by_path(module).items():
        for term in jax.tree.leaves(variable) if isinstance(variable, Loss) else ():
            if jnp.shape(term):
                raise UserError(
                    f"the loss {name_of(path)} has the shape {jnp.shape(term)}; sow one number, "
                    "which `nn.token_mean` gives"
                )
            terms.append(jnp.float32(term))
    return jnp.stack(terms).sum() if terms else None


def name_of(path: tuple) -> str:
    return ".".join(map(str, path))


def by_path(module: Any) -> Changes:
    state = module if isinstance(module, nnx.State) else nnx.state(module)
    return {path: x for path, x in nnx.to_flat_state(state) if isinstance(x, nnx.Variable)}


def _child(node: Any, key: str | int) -> Any:
    return node[key] if isinstance(key, int) or isinstance(node, dict) else getattr(node, key)
