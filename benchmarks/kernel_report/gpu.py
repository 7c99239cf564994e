"""What NVIDIA's compiler makes of the Hopper and Triton kernels, for GPUs that are not present."""

import itertools
import math
import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import jax

from based_jax.description.estimate import hlo
from based_jax.description.estimate.work import NO_WORK, memory_bytes
from benchmarks.kernel_report import programs
from benchmarks.kernel_report.figures import Kernel, Work, assemble, number
from benchmarks.kernel_report.programs import Program
from pallas_kernels.core.gpus import GPUS
from pallas_kernels.tools.targets import compile_for

TARGETS = "a100", "h100"


def rows(backend: str) -> list[dict]:
    """A row for each kernel of `hopper` or `triton`, in bfloat16."""
    return [
        {"target": target, "operation": name, **kernel._asdict()}
        for target in (["h100"] if backend == "hopper" else TARGETS)
        for name, calls in _cases(backend)
        for kernel in compiled_kernels(target, *calls)
    ]


def _cases(backend: str) -> Iterator[tuple[str, list[Program]]]:
    for width, full in itertools.product((64, 112), (False, True)):
        name = f"values of {width}, {'all' if full else 'no'} options"
        taylor = programs.taylor(backend, width, state=full, documents=full, decay=full)
        yield f"taylor, {name}", taylor
        if backend == "triton":
            window = programs.window(
                backend, width, 64 if full else None, state=full, documents=full
            )
            yield f"window, {name}", window
    if backend == "triton":
        for rule, dim in itertools.product(("linear", "delta rule"), (64, 128)):
            yield (
                f"{rule}, keys of {dim}",
                programs.linear(backend, dim, dim, delta=rule != "linear"),
            )
        yield "selective scan", programs.selective(backend)
        for rule, dim in itertools.product(("taylor", "gated taylor"), (8, 16, 24, 32)):
            yield (
                f"{rule}, d' = {dim}",
                programs.taylor(backend, 64, dim=dim, gate=rule != "taylor"),
            )


def compiled_kernels(target: str, *calls: Program, ptxas: str = "ptxas") -> list[Kernel]:
    """Compiles the programs, and lists their kernels in order. `ptxas` assembles Triton's."""
    return compiled_programs(target, *calls, ptxas=ptxas).kernels


def compiled_programs(target: str, *calls: Program, ptxas: str = "ptxas") -> Work:
    """The compilers learn where to dump on import, and dump a kernel once, so a process is made."""
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, _dump_into, (folder,)) as fresh,
    ):
        return fresh.submit(_compile_and_read, Path(folder), target, calls, ptxas).result()


def _dump_into(folder: str) -> None:
    os.environ.update(JAX_TRITON_DUMP_DIR=folder, MOSAIC_GPU_DUMP_TO=folder)
    jax.config.update("jax_enable_compilation_cache", False)


def _compile_and_read(folder: Path, target: str, calls: tuple[Program, ...], ptxas: str) -> Work:
    import jax_triton
    from jax.experimental.pallas import mosaic_gpu

    # No dump has the grid.
    with (
        mock.patch.object(jax_triton, "triton_call", wraps=jax_triton.triton_call) as triton_calls,
        mock.patch.object(mosaic_gpu, "kernel", wraps=mosaic_gpu.kernel) as mosaic_calls,
    ):
        texts = [compile_for(target, f, *arguments).as_text() or "" for f, arguments in calls]
    # Mosaic's dumps are numbered in the order of the program.
    mosaic = sorted(folder.glob("*.ptxas"), key=lambda log: number(r"(\d+)$", log.stem))
    triton = sorted(folder.glob("*/*.ptx"), key=os.path.getmtime)
    kernels = [_read_mosaic(log, mosaic_calls.call_args_list, target) for log in mosaic]
    kernels += [_read_triton(path, triton_calls.call_args_list, target, ptxas) for path in triton]
    moved = [size for text in texts for size in _bytes_of_launches(hlo.Program(text))]
    return Work(kernels, len(moved), sum(moved))


def _bytes_of_launches(program: hlo.Program) -> list[float]:
    steps = [step for step in program.entry if step.opcode not in NO_WORK]
    return [memory_bytes(program, step) for step in steps]


def _read_mosaic(log: Path, calls: list, target: str) -> Kernel:
    shared = number(r"smem_scratch_bytes=(\d+)", log.with_suffix(".resources.txt").read_text())
    name = log.stem.rpartition("_")[0]
    grid = next(call.kwargs["grid"] for call in calls if call.kwargs["kernel_name"] == name)
    ptx = log.with_suffix(".ptx").read_text()
    return Kernel.of(name, ptx, log.read_text(), shared, math.prod(grid), GPUS[target])


def _read_triton(path: Path, calls: list, target: str, ptxas: str) -> Kernel:
    config = "".join(path.with_name("config").read_text().split())
    launch = next(
        call.kwargs
        for call in calls
        if call.kwargs["name"] == path.stem and repr(call.kwargs["plan"]).replace(" ", "") in config
    )
    marks = [mark for mark in ("summary", "reverse") if getattr(launch["plan"], mark, False)]
    shared = number(r"shared_mem_bytes: (\d+)", path.with_suffix(".compile_info").read_text())
    # A launch assembles the PTX with XLA's ptxas, which `compile_for` has put first on PATH.
    ptx, name = path.read_text(), "_".join([path.stem, *marks])
    return Kernel.of(name, ptx, assemble(ptx, ptxas), shared, launch["grid"][0], GPUS[target])
