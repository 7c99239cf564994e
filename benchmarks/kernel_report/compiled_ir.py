"""Runs the Triton kernels on a CPU as Triton's compiler leaves them for a GPU.

Triton's own interpreter is wrong in bfloat16, and sees none of the compiler's work. ttsem executes
the optimised IR (TTGIR), with the GPU's tiles, pipelining and rounding. Nothing executes the PTX
that follows from it.
"""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any
from unittest import mock

import jax
import jax_triton
import numpy as np
import triton
import ttsem
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from pallas_kernels.core import chips
from pallas_kernels.core.gpus import GPUS

# Arrays lie this far apart, so that a pointer that overruns one lands in no other.
ADDRESS_SPACING = 1 << 36


@contextlib.contextmanager
def simulated_gpu(target: str) -> Iterator[None]:
    """Within this, `implementation="triton"` runs what it would on an `a100` or an `h100`."""
    gpu = GPUS[target]
    chip = chips.Chip("gpu", gpu.name, True, gpu.capability, gpu.multiprocessors)
    with (
        mock.patch.object(chips, "chip_of", lambda device: chip),
        mock.patch.object(jax_triton, "triton_call", _triton_call),
        # Triton 3.9's approximate division is newer than ttsem.
        mock.patch.dict(ttsem.ops.OPS, {"tt.approx_divf": ttsem.ops.OPS["arith.divf"]}),
        # ttsem sums a matmul term by term in Python, to match one GPU's last bit.
        mock.patch.object(ttsem.ops, "_fma_chain", _matmul),
    ):
        yield


def _matmul(a: np.ndarray, b: np.ndarray, total: np.ndarray, dtype: type) -> np.ndarray:
    return np.asarray(a @ b + total, dtype)


def _triton_call(
    *arrays: jax.Array,
    kernel: triton.JITFunction,
    name: str,
    out_shape: list[Any],
    grid: tuple[int],
    plan: Hashable,
    num_warps: int,
    num_stages: int,
    compute_capability: int,
    input_output_aliases: Mapping[int, int],
) -> list[jax.Array]:
    dtypes = tuple(x.dtype.name for x in [*arrays, *out_shape])
    module = _compile(kernel, dtypes, plan, num_warps, num_stages, compute_capability)

    def on_host(*arrays: jax.Array) -> list[np.ndarray]:
        inputs = [np.array(x, order="C") for x in arrays]
        outputs = [np.full(x.shape, np.nan, x.dtype) for x in out_shape]
        for source, target in input_output_aliases.items():
            outputs[target] = inputs[source]
        memory = ttsem.Memory()
        addresses: dict[int, int] = {}
        for x in inputs + outputs:
            if id(x) not in addresses:
                addresses[id(x)] = (1 + len(addresses)) * ADDRESS_SPACING
                memory.register(addresses[id(x)], x.view(np.uint8))
        pointers = [np.asarray(addresses[id(x)], np.int64) for x in inputs + outputs]
        with np.errstate(all="ignore"):
            ttsem.Interp(module, memory, (*grid, 1, 1)).run_grid(name, pointers)
        return outputs

    return jax.pure_callback(on_host, out_shape, *arrays)


@functools.cache
def _compile(
    kernel: triton.JITFunction,
    dtypes: tuple[str, ...],
    plan: Hashable,
    warps: int,
    stages: int,
    capability: int,
) -> Any:
    """The passes that jax-triton runs, on pointers that it takes to be aligned to 16 bytes."""
    target = GPUTarget("cuda", capability, 32)
    backend = CUDABackend(target)
    options = backend.parse_options(
        {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
    )
    pointers = [mangle_type(triton.MockTensor(dtype)) for dtype in dtypes]
    signature = dict(zip(kernel.arg_names, [*pointers, "constexpr"], strict=True))
    aligned = {(index,): backend.parse_attr("D") for index in range(len(dtypes))}
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    module = ASTSource(kernel, signature, {"plan": plan}, aligned).make_ir(
        target,
        options,
        backend.get_codegen_implementation(options),
        backend.get_module_map(),
        context,
    )
    module = backend.make_ttir(module, {}, options, capability)
    module = backend.make_ttgir(module, {}, options, capability)
    ttsem.mlir.enable_generic_printing()
    return ttsem.parse(str(module))
