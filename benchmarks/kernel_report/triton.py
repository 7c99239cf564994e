"""What the compilers make of the Triton kernels, for an A100 and an H100 that are not present."""

import functools
import multiprocessing
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels import init_taylor_state, init_window_state
from pallas_kernels.taylor import api
from pallas_kernels.taylor.api import TAYLOR
from pallas_kernels.tools.targets import compile_for
from pallas_kernels.window.api import WINDOW

TARGETS = ("a100", "h100")
BATCH = HEADS = 16
LENGTH = 16_384

Program = tuple[Callable[..., Any], tuple]
"""A picklable function, and the shapes and types of its arguments."""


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
    ]


def taylor_programs(
    value_dim: int,
    *,
    state: bool,
    documents: bool,
    decay: bool,
    dtype: str = "bfloat16",
    precise: bool = False,
    gate: bool = False,
    dim: int = 16,
) -> list[Program]:
    """Taylor attention with its gradients and, given a state, one step of decoding."""
    attend = functools.partial(_taylor, precise=precise)
    empty = jax.eval_shape(lambda: init_taylor_state(BATCH, HEADS, dim, value_dim))
    log_decay = jax.ShapeDtypeStruct((HEADS,), jnp.float32) if decay else None

    def arguments(length: int) -> tuple:
        q, v = (jax.ShapeDtypeStruct((BATCH, length, HEADS, n), dtype) for n in (dim, value_dim))
        ids = jax.ShapeDtypeStruct((BATCH, length), jnp.int32) if documents else None
        forget = jax.ShapeDtypeStruct((BATCH, length, HEADS), jnp.float32) if gate else None
        return q, q, v, empty.moments if state else None, forget, ids, log_decay

    programs: list[Program] = [(functools.partial(_both_passes, attend, 5), arguments(LENGTH))]
    return [*programs, (attend, arguments(1))] if state else programs


def _taylor(*inputs: Any, precise: bool) -> Any:
    *arrays, gate, documents, log_decay = inputs
    return api.run(TAYLOR.load("triton"), *arrays, documents, log_decay, gate, precise=precise)


def window_programs(
    dim: int, window: int | None, *, state: bool, documents: bool, dtype: str = "bfloat16"
) -> list[Program]:
    """Window attention with its gradients and, given a state, one step of decoding."""
    backend = WINDOW.load("triton")
    ring, _ = jax.eval_shape(
        lambda: init_window_state(BATCH, HEADS, dim, window=window, max_length=LENGTH, dtype=dtype)
    )
    keys = LENGTH + state * ring.slots
    token, q, k = (jax.ShapeDtypeStruct((BATCH, n, HEADS, dim), dtype) for n in (1, LENGTH, keys))
    ids = jax.ShapeDtypeStruct((BATCH, keys), jnp.int32) if documents else None
    attend = functools.partial(backend.attend, window=window)
    programs: list[Program] = [(functools.partial(_both_passes, attend, 3), (q, k, k, ids))]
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


def _both_passes(attend: Callable[..., Any], differentiable: int, *inputs: Any) -> Any:
    fixed = inputs[differentiable:]
    results, pull_back = jax.vjp(lambda *x: attend(*x, *fixed), *inputs[:differentiable])
    return results, pull_back(results)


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
