"""Logical axis names, and the one table that maps them to a mesh.

Modules know only the logical names. With no mesh in use, or one that lacks the mesh axes
below, everything here does nothing.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

RULES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "time": ("sequence",),
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "hidden": ("tensor",),
    "vocab": ("tensor",),
}

Axes = Sequence[str | None]


def partition(shape: Sequence[int], axes: Axes, mesh: AbstractMesh | None = None) -> PartitionSpec:
    """Splits each named dimension over its mesh axes, where they divide it."""
    mesh = mesh or jax.sharding.get_abstract_mesh()
    free = {
        name: size
        for name, size, kind in zip(mesh.axis_names, mesh.axis_sizes, mesh.axis_types, strict=True)
        if kind == AxisType.Auto and size > 1
    }
    spec = []
    for size, axis in zip(shape, axes, strict=False):
        names = [name for name in RULES.get(axis or "", ()) if name in free]
        while size % math.prod(free[name] for name in names):
            names.pop()
        spec.append(tuple(names) or None)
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


def per_shard(
    kernel: Callable[..., tuple[jax.Array, Any]],
    arrays: Sequence[jax.Array],
    state: Any,
    segment_ids: jax.Array | None,
    **per_head: jax.Array | None,
) -> tuple[jax.Array, Any]:
    """Runs `kernel` on each device's own rows and heads: fused kernels cannot be partitioned.

    `arrays` are [batch, time, heads, ...], the state's leaves [batch] or [batch, heads, ...],
    and `per_head` arguments [heads].
    """

    def run(arrays: Any, state: Any, segment_ids: Any, per_head: Any) -> tuple[jax.Array, Any]:
        return kernel(*arrays, state=state, segment_ids=segment_ids, **per_head)

    batch = arrays[0].shape[0]
    heads = min(x.shape[2] for x in arrays)
    rows, columns = partition((batch, heads), ("batch", "heads"))
    if not (rows or columns):
        return run(arrays, state, segment_ids, per_head)
    spec = PartitionSpec(rows, None, columns)
    state_spec = jax.tree.map(lambda x: PartitionSpec(*(rows, columns)[: x.ndim]), state)
    return jax.shard_map(
        run,
        in_specs=(spec, state_spec, PartitionSpec(rows), PartitionSpec(columns)),
        out_specs=(spec, state_spec),
        check_vma=False,
    )(arrays, state, segment_ids, per_head)
