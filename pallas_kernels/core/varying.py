"""Running inside `jax.shard_map`, whose types say over which mesh axes each array varies.

A loop's first carry, a kernel's outputs and a hand-written gradient would each have to state that.
An operation never communicates, so it is told none of it: its results vary as its inputs do.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax._src import config
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def axes_of(arrays: Any) -> frozenset:
    """The mesh axes over which any of them varies."""
    tracers = (x for x in jax.tree.leaves(arrays) if isinstance(x, jax.core.Tracer))
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in tracers))


def alike(arrays: Any, *others: Any) -> Any:
    """`arrays`, each varying over every axis that any of them, or of `others`, does."""
    if not (axes := axes_of((arrays, others))):
        return arrays
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(axes - axes_of(x)), to="varying"), arrays)


def unaware(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of arrays, which is shown them as if they did not vary."""

    def wrapped(*arrays: Any) -> Any:
        if not (axes := axes_of(arrays)):
            return function(*arrays)
        # The cast comes first, since its transpose sums the gradient of what the devices share.
        hidden = jax.tree.map(functools.partial(_retype_p.bind, axes=frozenset()), alike(arrays))
        return jax.tree.map(functools.partial(_retype_p.bind, axes=axes), function(*hidden))

    return wrapped


def unchecked() -> AbstractContextManager:
    """Goes around `pallas_call`, which would want to be told that its outputs do not vary."""
    return config._check_vma(False)


def _retyped(aval: Any, axes: frozenset) -> Any:
    # A Triton kernel's outputs come with no mesh.
    sharding = aval.sharding.update(mesh=jax.sharding.get_abstract_mesh())
    varying = aval.manual_axis_type.update(varying=axes)
    return aval.update(sharding=sharding, manual_axis_type=varying)


def _transpose(cotangent: jax.Array, x: Any, axes: frozenset) -> list[jax.Array]:
    return [_retype_p.bind(cotangent, axes=x.aval.manual_axis_type.varying)]


_retype_p = Primitive("retype")
_retype_p.def_impl(lambda x, axes: x)
_retype_p.def_abstract_eval(_retyped)
mlir.register_lowering(_retype_p, lambda context, x, axes: [x])
ad.deflinear2(_retype_p, _transpose)
batching.defvectorized(_retype_p)
