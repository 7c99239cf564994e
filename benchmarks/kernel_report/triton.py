"""What the compilers make of the Triton kernels, for an A100 and an H100 that are not present."""

import functools
import itertools
import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.kernel_report import linear, selective, taylor
from benchmarks.kernel_report.programs import Program, both_passes
from pallas_kernels import init_window_state
from pallas_kernels.tools.targets import compile_for
from pallas_kernels.window.api import WINDOW

TARGETS = ("a100", "h100")
BATCH = HEADS = 16
LENGTH = 16_384


class Kernel(NamedTuple):
    """The static figures of one compiled kernel.

    Attributes:
        registers: per thread, of at most 255.
        spill_bytes: per thread, stores and loads together.
        shared_bytes: per block.
        matrix_instructions: `mma`s and `wgmma`s in the code. A loop's body counts once.
    """

    name: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    matrix_instructions: int


def rows() -> list[dict]:
    """A row for each kernel in bfloat16, plain and with all its options."""
    return [
        {
            "target": target,
            "value_dim": width,
            "options": "all" if full else "none",
            "precise": precise,
            **k._asdict(),
        }
        for target in TARGETS
        for precise in (False, True)
        for width in (64, 112)
        for full in (False, True)
        for k in compiled_kernels(
            target,
            *taylor_programs(width, state=full, documents=full, decay=full, precise=precise),
            *(
                []
                if precise
                else window_programs(width, 64 if full else None, state=full, documents=full)
            ),
        )
    ] + _family_rows()


def taylor_programs(value_dim: int, **options: Any) -> list[Program]:
    return taylor.programs("triton", value_dim, **options)


def _family_rows() -> list[dict]:
    family = {
        f"{rule}, keys of {dim}": linear.programs("triton", dim, dim, delta=rule == "delta rule")
        for rule in ("linear", "delta rule")
        for dim in (64, 128)
    }
    family["selective scan"] = selective.programs("triton")
    for dim, gate in itertools.product((8, 16, 24, 32), (False, True)):
        family[f"{'gated ' * gate}taylor, d' = {dim}"] = taylor_programs(64, dim=dim, gate=gate)
    return [
        {"target": target, "operation": name, **kernel._asdict()}
        for target in TARGETS
        for name, programs in family.items()
        for kernel in compiled_kernels(target, *programs)
    ]


def window_programs(
    dim: int, window: int | None, *, state: bool, documents: bool, dtype: str = "bfloat16"
) -> list[Program]:
    """Window attention with its gradients and, given a state, one step of decoding."""
    backend = WINDOW.load("triton")
    ring = jax.eval_shape(
        lambda: init_window_state(BATCH, HEADS, dim, window=window, max_length=LENGTH, dtype=dtype)
    ).ring
    keys = LENGTH + state * ring.slots
    token, q, k = (jax.ShapeDtypeStruct((BATCH, n, HEADS, dim), dtype) for n in (1, LENGTH, keys))
    ids = jax.ShapeDtypeStruct((BATCH, keys), jnp.int32) if documents else None
    attend = functools.partial(backend.attend, window=window)
    programs: list[Program] = [both_passes(attend, (q, k, k, ids), fixed=1)]
    return [*programs, (backend.decode, (token, ring))] if state else programs


def compiled_kernels(target: str, *programs: Program) -> list[Kernel]:
    """Compiles `programs` through jax-triton, and lists their kernels in order.

    jax-triton learns where to dump on import, and dumps a kernel once, so a fresh process works.
    """
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, _dump_into, (folder,)) as fresh,
    ):
        return fresh.submit(_compile_and_read, Path(folder), target, programs).result()


def _dump_into(folder: str) -> None:
    os.environ["JAX_TRITON_DUMP_DIR"] = folder


def _compile_and_read(folder: Path, target: str, programs: tuple[Program, ...]) -> list[Kernel]:
    for function, arguments in programs:
        compile_for(target, function, *arguments)
    return [_read(ptx) for ptx in sorted(folder.glob("*/*.ptx"), key=os.path.getmtime)]


def _read(path: Path) -> Kernel:
    # A launch assembles the PTX with XLA's ptxas, which `compile_for` has put first on PATH.
    ptx = path.read_text()
    (architecture,) = re.findall(r"^\.target (\w+)", ptx, re.MULTILINE)
    command = ["ptxas", "-v", f"-arch={architecture}", path, "-o", path.with_suffix(".cubin")]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr  # type: ignore[arg-type]
    (registers,) = re.findall(r"Used (\d+) registers", log)
    stores, loads = re.findall(r"(\d+) bytes spill", log)
    (shared,) = re.findall(
        r"shared_mem_bytes: (\d+)", path.with_suffix(".compile_info").read_text()
    )
    is_reverse = "reverse=True" in path.with_name("config").read_text()
    return Kernel(
        name=path.stem + "_reverse" * is_reverse,
        registers=int(registers),
        spill_bytes=int(stores) + int(loads),
        shared_bytes=int(shared),
        matrix_instructions=len(re.findall(r"\b(?:mma\.sync|wgmma\.mma_async)", ptx)),
    )
