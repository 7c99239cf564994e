"""What NVIDIA's compiler makes of the Mosaic GPU kernels, for an H100 that is not present."""

import functools
import multiprocessing
import os
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.taylor import api, hopper
from pallas_kernels.taylor.features import zero_moments
from pallas_kernels.tools.targets import compile_for


class Kernel(NamedTuple):
    """The static figures of one compiled kernel.

    Attributes:
        registers: per thread, of at most 255.
        spill_bytes: per thread, stores and loads together.
        shared_bytes: per block.
        matrix_instructions: `wgmma`s in the code, each an HGMMA. A loop's body counts once.
        serialized: whether the assembler gave up on running them asynchronously.
    """

    name: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    matrix_instructions: int
    serialized: bool


def compiled_kernels(function: Callable[..., Any], *args: Any) -> list[Kernel]:
    """Compiles `function`, whose `args` need only shapes and types, and lists its kernels.

    A process reports on a kernel only the first time it compiles it, so a fresh one does the
    work. `function` must therefore be picklable: defined at the top of a module.
    """
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as folder, fresh:
        fresh.submit(_compile_and_dump, folder, function, *args).result()
        # Dumps are named after the kernel and numbered in the order of the program.
        logs = Path(folder).glob("*.ptxas")
        return [_read(log) for log in sorted(logs, key=lambda log: _number(r"(\d+)$", log.stem))]


def taylor_kernels(
    value_dim: int,
    *,
    state: bool = False,
    documents: bool = False,
    decay: bool = False,
    gradient: bool = True,
    precise: bool = False,
    length: int = 16_384,
) -> list[Kernel]:
    """The kernels of Taylor attention, at batch 16 with 16 heads."""
    batch = heads = dim = 16
    q, v = (jax.ShapeDtypeStruct((batch, length, heads, n), jnp.bfloat16) for n in (dim, value_dim))
    moments = jax.eval_shape(lambda: zero_moments(batch, heads, dim, value_dim)) if state else None
    ids = jax.ShapeDtypeStruct((batch, length), jnp.int32) if documents else None
    log_decay = jax.ShapeDtypeStruct((heads,), jnp.float32) if decay else None
    function = functools.partial(both_passes if gradient else _forward, precise=precise)
    return compiled_kernels(function, q, q, v, moments, ids, log_decay)


def decode_kernels(value_dim: int) -> list[Kernel]:
    """The kernel of one step, which is the same with or without documents and decay."""
    return taylor_kernels(
        value_dim, state=True, documents=True, decay=True, gradient=False, length=1
    )


def rows() -> list[dict]:
    """A row for each Taylor kernel, plain and with state, documents and decay; precise or not."""
    whole = [
        {
            "value_dim": value_dim,
            "options": "all" if full else "none",
            "precise": precise,
            **kernel._asdict(),
        }
        for precise in (False, True)
        for value_dim in (64, 112)
        for full in (False, True)
        for kernel in taylor_kernels(
            value_dim, state=full, documents=full, decay=full, precise=precise
        )
    ]
    return whole + [
        {"value_dim": value_dim, "options": "all", "precise": False, **kernel._asdict()}
        for value_dim in (64, 112)
        for kernel in decode_kernels(value_dim)
    ]


def both_passes(*inputs: Any, precise: bool = False) -> Any:
    """`hopper.attend` and its gradients."""
    attend = functools.partial(hopper.attend, precise=precise)
    results, pull_back = jax.vjp(lambda *x: attend(*x, *inputs[4:]), *inputs[:4])
    return results, pull_back(results)


def _forward(*inputs: Any, precise: bool) -> Any:
    """By name, since another process compiles it and a module cannot be sent there."""
    return api.run(hopper, *inputs, precise=precise)


def _compile_and_dump(folder: str, function: Callable[..., Any], *args: Any) -> None:
    os.environ["MOSAIC_GPU_DUMP_TO"] = folder
    jax.config.update("jax_enable_compilation_cache", False)
    compile_for("h100", function, *args)


def _read(path: Path) -> Kernel:
    log, ptx, resources = (
        path.with_suffix(suffix).read_text() for suffix in (".ptxas", ".ptx", ".resources.txt")
    )
    return Kernel(
        name=path.stem.rpartition("_")[0],
        registers=_number(r"Used (\d+) registers", log),
        spill_bytes=sum(_number(rf"(\d+) bytes spill {way}", log) for way in ("stores", "loads")),
        shared_bytes=_number(r"smem_scratch_bytes=(\d+)", resources),
        matrix_instructions=ptx.count("wgmma.mma_async"),
        serialized="serialized" in log,
    )


def _number(pattern: str, text: str) -> int:
    match = re.search(pattern, text)
    if match is None:
        raise ValueError(f"the compiler's report has changed: no {pattern!r} in {text!r}")
    return int(match[1])
