"""The kind of device that a call is being compiled for."""

import re
from typing import Any, NamedTuple

import jax

from pallas_kernels.core.gpus import GPUS


class Chip(NamedTuple):
    """A kind of device, and whether this process has one.

    Attributes:
        capability: an NVIDIA GPU's compute capability where it is known, such as 86 for 8.6.
        multiprocessors: likewise.
    """

    platform: str
    kind: str
    present: bool
    capability: int | None = None
    multiprocessors: int | None = None

    @property
    def family(self) -> str:
        """`cpu`, `tpu`, `hopper`, or `gpu` for any other GPU."""
        if self.platform in ("cpu", "tpu"):
            return self.platform
        return "hopper" if re.search(r"\bG?H(100|200|800|20)\b", self.kind) else "gpu"


def target_chip() -> Chip:
    """The chip of the mesh in use, or else of the default device."""
    device: Any = jax.sharding.get_abstract_mesh().abstract_device
    if device is None:
        device = jax.config.jax_default_device
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return chip_of(device)


def chip_of(device: Any) -> Chip:
    """Describes a device, or the abstract device of a mesh."""
    platform = getattr(device, "platform", jax.default_backend())
    kind = device.device_kind
    if platform == "cpu":
        return Chip(platform, kind, present=True)
    local = jax.local_devices()[0]
    if local.device_kind != kind:
        gpu = next((gpu for gpu in GPUS.values() if gpu.name == kind), None)
        sizes = () if gpu is None else (gpu.capability, gpu.multiprocessors)
        return Chip(platform, kind, False, *sizes)
    # A TPU has none, and an AMD GPU's is a name such as gfx942.
    version = re.fullmatch(r"(\d+)\.(\d)", getattr(local, "compute_capability", ""))
    capability = int(version[1] + version[2]) if version else None
    cores = getattr(local, "core_count", None) if capability else None
    return Chip(platform, kind, present=True, capability=capability, multiprocessors=cores)
