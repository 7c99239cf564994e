"""The device mesh, and batches laid out on it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding

from based_jax.nn import checks
from based_jax.nn.axes import partition
from pallas_kernels.errors import UserError

# From the axis that talks least to the one that talks most, and so needs the nearest devices.
AXES = ("data", "fsdp", "sequence", "tensor")

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    """How the devices are divided. The sizes multiply to their number.

    Attributes:
        data: splits the batch. If unset, takes the devices that the other axes leave.
        fsdp: splits the batch, the weights and the optimiser's state.
        tensor: splits heads, hidden channels and the vocabulary.
        sequence: splits each sequence.
    """

    data: int | None = None
    fsdp: int = 1
    tensor: int = 1
    sequence: int = 1

    def __post_init__(self) -> None:
        checks.at_least(1, self, "data", "fsdp", "tensor", "sequence")


def make_mesh(config: MeshConfig, devices: Sequence[Any] | None = None) -> Mesh:
    """Arranges `devices`, by default all of them. Between slices only `data` and `fsdp` run."""
    devices = devices or jax.devices()
    others = config.fsdp * config.sequence * config.tensor
    shape = (config.data or max(1, len(devices) // others), *(getattr(config, a) for a in AXES[1:]))
    if math.prod(shape) != len(devices):
        sizes = " × ".join(f"mesh.{axis}={size}" for axis, size in zip(AXES, shape, strict=True))
        fix = "change the mesh"
        if devices[0].platform == "cpu":
            fix += f", or simulate them with JAX_NUM_CPU_DEVICES={math.prod(shape)}"
        raise UserError(f"{sizes} does not make the {len(devices)} devices here; {fix}")
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
        return Mesh(grid, AXES)
    across_data = math.gcd(slices, shape[0])
    across = (across_data, slices // across_data, 1, 1)
    if shape[1] % across[1]:
        raise UserError(f"mesh.data × mesh.fsdp must be a multiple of the {slices} slices")
    within = [size // parts for size, parts in zip(shape, across, strict=True)]
    grid = mesh_utils.create_hybrid_device_mesh(
        within, across, devices, allow_split_physical_axes=True
    )
    return Mesh(grid, AXES)


def mesh_under(x: Any) -> Mesh:
    """The mesh that `x` lies on if it is one of ours, or else one over the same devices."""
    sharding = getattr(x, "sharding", None)
    if getattr(mesh := getattr(sharding, "mesh", None), "axis_names", None) == AXES:
        return mesh  # type: ignore[return-value]
    devices = sharding.device_set if sharding else jax.local_devices()[:1]
    return make_mesh(MeshConfig(), sorted(devices, key=lambda device: device.id))


def batch_shards(mesh: Mesh) -> int:
    return mesh.shape["data"] * mesh.shape["fsdp"]


class BatchLayout:
    """Which rows of a batch this host holds, and how to place them."""

    def __init__(self, mesh: Mesh, batch_size: int) -> None:
        self.mesh, self.batch_size = mesh, batch_size
        indices = self.sharding(1).addressable_devices_indices_map((batch_size, 1)).values()
        self.rows = sorted({row for at in indices if at for row in range(batch_size)[at[0]]})

    @classmethod
    def holding(cls, rows: int, mesh: Mesh) -> "BatchLayout":
        """For the smallest batch of at least `rows` that the mesh divides."""
        return cls(mesh, -(-rows // batch_shards(mesh)) * batch_shards(mesh))

    def sharding(self, length: int) -> NamedSharding:
        spec = partition((self.batch_size, length), ("batch", "time"), self.mesh.abstract_mesh)
        return NamedSharding(self.mesh, spec)

    def place(self, batch: T) -> T:
        """Global arrays from this host's `rows`."""
        if self.mesh.size == 1:
            return batch  # `jit` copies them more cheaply, which a tiny model's step feels.

        def place(local: np.ndarray) -> jax.Array:
            shape = self.batch_size, local.shape[1]
            return jax.make_array_from_process_local_data(self.sharding(shape[1]), local, shape)

        return jax.tree.map(place, batch)
