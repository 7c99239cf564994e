"""Running under Explicit mesh axes, where every operation would have to state its sharding.

A call hands those axes to the compiler for its length. The logical axes follow the way in which
the caller laid out the input and the weights, so that fused kernels still run on each shard.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from flax import nnx
from jax.sharding import AxisType, PartitionSpec

from based_jax.nn import variables
from based_jax.nn.axes import rules_following

Method = TypeVar("Method", bound=Callable[..., Any])


def on_any_mesh(method: Method) -> Method:
    """Wraps a module's method from x [batch, time, ...] and `state` to (y, state), or to y.

    y is laid out as x, and the state as it came, so that it can be a loop's carry.
    """
    signature = inspect.signature(method)
    first = list(signature.parameters)[1]

    @functools.wraps(method)
    def wrapped(module: nnx.Module, *args: Any, **keywords: Any) -> Any:
        mesh, x = jax.sharding.get_abstract_mesh(), args[0] if args else keywords.get(first)
        if mesh.empty and isinstance(x, jax.Array):  # An array can bring its own.
            mesh = jax.typeof(x).sharding.mesh
        if not mesh.explicit_axes:
            return method(module, *args, **keywords)
        _, *given = signature.bind(module, *args, **keywords).arguments.items()
        with jax.sharding.use_abstract_mesh(mesh):
            return _handed_over(method, module, dict(given), first)

    return cast(Method, wrapped)


def _handed_over(method: Callable, module: nnx.Module, arguments: dict, first: str) -> Any:
    mesh, x = jax.sharding.get_abstract_mesh(), _spec(arguments[first])
    graph, weights = nnx.split(module)
    layouts = [(("batch", "time"), x)] + [
        (weight.get_metadata().get("axes", ()), _spec(weight.get_value()))
        for _, weight in nnx.to_flat_state(weights)
        if isinstance(weight, nnx.Variable)
    ]
    auto = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    with jax.sharding.use_abstract_mesh(auto), rules_following(layouts):
        before, given = jax.tree.map(_released, (weights, arguments))
        twin = nnx.merge(graph, before, copy=True)
        out = method(twin, **given)
    _keep_changes(module, before, twin)
    y, *state = out if isinstance(out, tuple) else [out]
    width = x[-1] if len(x) == y.ndim and y.shape == arguments[first].shape else None
    y = jax.reshard(y, PartitionSpec(*(*x, None, None)[: y.ndim - 1], width))
    return (y, jax.tree.map(_laid_out_as, *state, arguments.get("state"))) if state else y


def _keep_changes(module: nnx.Module, before: nnx.State, twin: nnx.Module) -> None:
    """Copies back what the call set on `twin`, such as running statistics, laid out as it was."""
    own, changes = variables.by_path(module), variables.changes(before, twin)
    for path, variable in changes.items():
        value, old = variable.get_value(), own[path].get_value() if path in own else None
        if len({jax.tree.structure(x) for x in (value, old)}) == 1:
            changes[path] = variable.replace(jax.tree.map(_laid_out_as, value, old))
        else:
            changes[path] = variable.replace(jax.tree.map(_released, value))
    variables.write(module, changes)


def _spec(x: Any) -> tuple:
    return tuple(jax.typeof(x).sharding.spec) if isinstance(x, jax.Array) else ()


def _released(x: Any) -> Any:
    return jax.reshard(x, PartitionSpec()) if isinstance(x, jax.Array) else x


def _laid_out_as(x: jax.Array, old: Any) -> jax.Array:
    return jax.reshard(x, PartitionSpec(*_spec(old)))
