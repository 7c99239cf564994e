"""Logical axis names, and the one table that maps them to a mesh.

Modules know only the logical names. With no mesh in use, or one that lacks the mesh axes
below, everything here does nothing.
"""

import contextlib
import contextvars
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, PartitionSpec

from pallas_kernels.errors import UserError

RULES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "time": ("sequence",),
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "hidden": ("tensor",),
    "vocab": ("tensor",),
}

Axes = Sequence[str | None]

_rules = contextvars.ContextVar("rules", default=RULES)  # noqa: B039
_following = contextvars.ContextVar("following", default=False)


class UnusedAxisWarning(UserWarning):
    """A mesh axis does not divide a dimension that it should split."""


@contextlib.contextmanager
def axis_rules(**rules: str | tuple[str, ...]) -> Iterator[None]:
    """Maps logical axes to your own mesh's, as in `batch="x", heads="y"`, in place of our table.

    Enter it inside the function that you `jit`: a cached trace would not see it change.
    """
    if unknown := rules.keys() - RULES.keys():
        raise UserError(f"there is no logical axis {min(unknown)}; use {', '.join(RULES)}")
    token = _rules.set(
        {axis: (n,) if isinstance(n, str) else tuple(n) for axis, n in rules.items()}
    )
    try:
        yield
    finally:
        _rules.reset(token)


@contextlib.contextmanager
def rules_following(layouts: Iterable[tuple[Axes, Sequence]]) -> Iterator[None]:
    """Adds to the rules the mesh axes that arrays are split over, given as (axes, spec) pairs."""
    found: dict[str | None, tuple[str, ...]] = {}
    for axes, spec in layouts:
        for axis, names in zip(axes, spec, strict=False):
            if names:
                found.setdefault(axis, tuple(jax.tree.leaves(names)))
    rules, taken = {}, {*found.get("batch", ()), *found.get("time", ())}
    for axis in RULES:
        # An array can use a mesh axis only once, and the rows and time have first call.
        own = found.get(axis, ()) if axis in ("batch", "time") else ()
        wanted = (*found.get(axis, ()), *_rules.get().get(axis, ()))
        rules[axis] = tuple(dict.fromkeys(n for n in wanted if n in own or n not in taken))
        taken |= set(rules[axis]) if axis in ("batch", "time") else set()
    token = _following.set(True)
    try:
        with axis_rules(**rules):
            yield
    finally:
        _following.reset(token)


def mesh_axes(axis: str | None, mesh: AbstractMesh | None = None) -> dict[str, int]:
    """The names and sizes of the mesh axes that a logical axis is split over."""
    mesh = mesh or jax.sharding.get_abstract_mesh()
    kinds = dict(zip(mesh.axis_names, mesh.axis_types, strict=True))
    return {
        name: mesh.shape[name]
        for name in _rules.get().get(axis or "", ())
        # Axes of size 1 stay in, or the gradient of `shard_map` would sum over them.
        if kinds.get(name) == AxisType.Auto and mesh.size > 1
    }


def partition(shape: Sequence[int], axes: Axes, mesh: AbstractMesh | None = None) -> PartitionSpec:
    """Splits each named dimension over its mesh axes, and warns of one that does not divide it."""
    spec = []
    for size, axis in zip(shape, axes, strict=False):
        kept = mesh_axes(axis, mesh)
        while size % (parts := math.prod(kept.values())):
            name, devices = kept.popitem()
            # One prompt, or one decoded token, is whole on any mesh.
            if devices > 1 and (size > 1 or axis not in ("batch", "time")):
                warnings.warn(
                    f"the mesh axis {name}={devices} does not split a dimension of {size} "
                    f"({axis}), which {parts} does not divide; its devices each hold all of it",
                    UnusedAxisWarning,
                    stacklevel=1,  # One place, so that Python shows each message once.
                )
        spec.append(tuple(kept) or None)
    return PartitionSpec(*spec)


def shard_count(shape: Sequence[int], axes: Axes) -> int:
    """Into how many parts `partition` cuts an array, on the mesh in use."""
    sizes = jax.sharding.get_abstract_mesh().shape
    names = jax.tree.leaves(tuple(partition(shape, axes)))
    return math.prod(sizes[name] for name in names)


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Tells the compiler how an activation is laid out."""
    spec = partition(x.shape, axes)
    return jax.lax.with_sharding_constraint(x, spec) if any(spec) else x


def replicate(x: jax.Array) -> jax.Array:
    """Gives every device the whole of a result, so that any host can read it."""
    if AxisType.Auto not in jax.sharding.get_abstract_mesh().axis_types:
        return x
    return jax.lax.with_sharding_constraint(x, PartitionSpec())


def mesh_of(x: jax.Array) -> contextlib.AbstractContextManager:
    """Puts to use the mesh that `x` is spread over, if there is one."""
    mesh = getattr(getattr(x, "sharding", None), "mesh", None)
    return (
        jax.set_mesh(mesh) if isinstance(mesh, Mesh) and mesh.size > 1 else contextlib.nullcontext()
    )


def per_shard(
    kernel: Callable[..., tuple[jax.Array, Any]],
    arrays: Sequence[Any],
    state: Any,
    segment_ids: jax.Array | None,
    /,
    *,
    state_before: Callable[..., Any] | None = None,
    **per_head: jax.Array | None,
) -> tuple[jax.Array, Any]:
    """Runs `kernel` on each device's own rows and heads: fused kernels cannot be partitioned.

    `arrays` are [batch, time, heads, ...], the state's leaves [batch] or [batch, heads, ...], and
    `per_head` arguments [..., heads]. With no state, time is split too if there is a
    `state_before(axis, *arrays, segment_ids=, **per_head)` to start each device's stretch.
    """
    sizes = (*arrays[0].shape[:2], min(x.shape[2] for x in jax.tree.leaves(arrays)))
    split_time = state is None and state_before is not None
    spec = partition(sizes, ("batch", "time" if split_time else None, "heads"))
    rows, time, heads = spec
    stretches = shard_count(sizes[1:2], ["time"]) if split_time else 1

    def run(arrays: Any, state: Any, segment_ids: Any, per_head: Any) -> tuple[jax.Array, Any]:
        if state_before is None or stretches == 1:
            return kernel(*arrays, state=state, segment_ids=segment_ids, **per_head)
        state = state_before(time, *arrays, segment_ids=segment_ids, **per_head)
        return kernel(*arrays, state=state, segment_ids=segment_ids, **per_head)[0], None

    state_spec = jax.tree.map(lambda x: PartitionSpec(*(rows, heads)[: x.ndim]), state)
    head_spec = jax.tree.map(lambda x: PartitionSpec(*[None] * (x.ndim - 1), heads), per_head)
    in_specs = spec, state_spec, PartitionSpec(rows, time), head_spec
    return on_each_device(run, in_specs, (spec, state_spec))(arrays, state, segment_ids, per_head)


def on_each_device(function: Callable[..., Any], in_specs: tuple, out_specs: Any) -> Any:
    """`shard_map`, unless there is nothing to split. The first spec has every axis in use."""
    # An input that is known to be whole on each device still needs a kernel on each.
    if not (any(in_specs[0]) or _following.get() and jax.sharding.get_abstract_mesh().auto_axes):
        return function
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, check_vma=False)
