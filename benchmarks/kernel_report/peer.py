"""What the same Triton makes of flash-linear-attention's kernels, for an H100 that is not present.

Its own Python runs on tensors with no data, and each launch is compiled in place of being run.
Prints JSON. Needs PyTorch, fla-core and Triton, but no JAX device.
"""

import contextlib
import json
import math
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner

from benchmarks.kernel_report.figures import Kernel, Work, assemble
from pallas_kernels.core.gpus import GPUS

GPU = GPUS["h100"]
HEADS = 16
LARGEST_BLOCK_BYTES = (GPU.shared_kib - 1) * 1024


def both_passes(operation: str, batch: int, length: int) -> Work:
    """Of `taylor` or the `delta rule`, at the sizes of `programs.at_training_size`."""

    def tokens(*width: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        shape = batch, length, HEADS, *width
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)

    launches = _Launches()
    with _absent_gpu(), launches.compiling():
        from fla.ops.based import fused_chunk_based
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        if operation == "taylor":
            inputs = [tokens(16), tokens(16), tokens(64)]
        else:
            inputs = [tokens(128) for _ in "qkv"] + [tokens(dtype=torch.float32) for _ in "gb"]
        with launches:
            out = (fused_chunk_based if operation == "taylor" else chunk_gated_delta_rule)(*inputs)
            out = out if operation == "taylor" else out[0]
            torch.autograd.grad(out, inputs, torch.empty_like(out))
    return Work(launches.kernels, len(launches.sizes), sum(launches.sizes))


class _Launches(TorchDispatchMode):
    """Counts PyTorch's own launches while it is entered, and Triton's while `compiling`."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels: list[Kernel] = []
        self.sizes: list[int] = []

    def __torch_dispatch__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        name = function.__name__
        if not (function.is_view or "empty" in name or "view" in name):
            read = () if name.startswith("new_") or "_like" in name else args
            self.sizes.append(_bytes(read) + _bytes(result))
        return result

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        compile_only: Callable[..., Any] = triton.JITFunction.run

        def run(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
            compiled = compile_only(function, *args, grid=grid, warmup=True, **kwargs)
            named = dict(zip(function.arg_names, args, strict=False)) | kwargs
            blocks = math.prod(grid(named) if callable(grid) else grid)
            ptx, shared = compiled.asm["ptx"], compiled.metadata.shared
            log = assemble(ptx, triton.knobs.nvidia.ptxas_blackwell.path)
            self.kernels.append(Kernel.of(function.__name__, ptx, log, shared, blocks, GPU))
            self.sizes.append(_bytes(list(named.values())))

        def rank(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> tuple:
            """With nothing to time, take the tiles that look best in the columns of the report."""
            tuner.fn.run(*args, **kwargs, **config.all_kwargs())
            kernel, _ = self.kernels.pop(), self.sizes.pop()
            return kernel.shared_bytes > LARGEST_BLOCK_BYTES, kernel.spill_bytes, -kernel.resident

        with (
            mock.patch.object(triton.JITFunction, "run", run),
            mock.patch.object(Autotuner, "_bench", rank),
            # A real card must not find these choices later.
            mock.patch.object(Autotuner, "check_disk_cache", lambda *x: x[-1]()),
        ):
            yield


def _bytes(tree: Any) -> int:
    """An array that is passed twice is read once."""
    tensors = {id(x): x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)}
    return sum(x.nbytes for x in tensors.values())


@contextlib.contextmanager
def _absent_gpu() -> Iterator[None]:
    sizes = {"multiprocessor_count": GPU.multiprocessors, "max_shared_mem": LARGEST_BLOCK_BYTES}
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", GPU.capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        utils=SimpleNamespace(get_device_properties=lambda device: sizes),
    )
    properties = SimpleNamespace(
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=LARGEST_BLOCK_BYTES,
        multi_processor_count=GPU.multiprocessors,
    )
    triton.runtime.driver.set_active(driver)
    with mock.patch.multiple(
        torch.cuda,
        device_count=lambda: 1,
        get_device_name=lambda *_: GPU.name,
        get_device_capability=lambda *_: divmod(GPU.capability, 10),
        get_device_properties=lambda *_: properties,
    ):
        yield


if __name__ == "__main__":
    operation, batch, length = sys.argv[1:]
    print(json.dumps(both_passes(operation, int(batch), int(length))))
