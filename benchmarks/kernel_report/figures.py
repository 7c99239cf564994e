"""The static figures of a GPU kernel, read from its PTX and from the assembler's report."""

import os
import re
import subprocess
from typing import NamedTuple

from pallas_kernels.core.gpus import Gpu

# The limits of one multiprocessor, on sm_80 and sm_90 alike.
REGISTERS, THREADS, BLOCKS = 1 << 16, 2048, 32
REGISTER_GRAIN, RESERVED_BYTES = 8, 1024


class Kernel(NamedTuple):
    """One compiled kernel. In the counts of instructions, a loop's body counts once.

    Attributes:
        blocks: in the launch.
        resident: how many of them fit on one multiprocessor at once.
        registers: per thread, of at most 255.
        spill_bytes: per thread, stores and loads together.
        shared_bytes: per block.
        matrix_instructions: `mma`s and `wgmma`s.
        barriers: instructions at which a block's warps wait for one another.
        serialized: whether the assembler gave up on running `wgmma`s asynchronously.
    """

    name: str
    blocks: int
    resident: int
    threads: int
    registers: int
    spill_bytes: int
    shared_bytes: int
    matrix_instructions: int
    barriers: int
    serialized: bool

    @classmethod
    def of(cls, name: str, ptx: str, log: str, shared: int, blocks: int, gpu: Gpu) -> "Kernel":
        threads = number(r"\.(?:req|max)ntid (\d+)", ptx)
        registers = number(r"Used (\d+) registers", log)
        allocated = threads * (registers + -registers % REGISTER_GRAIN)
        by_memory = gpu.shared_kib * 1024 // (shared + RESERVED_BYTES)
        return cls(
            name=name,
            blocks=blocks,
            resident=min(REGISTERS // allocated, by_memory, THREADS // threads, BLOCKS),
            threads=threads,
            registers=registers,
            spill_bytes=sum(number(rf"(\d+) bytes spill {w}", log) for w in ("stores", "loads")),
            shared_bytes=shared,
            matrix_instructions=len(re.findall(r"\b(?:mma\.sync|wgmma\.mma_async)", ptx)),
            barriers=len(re.findall(r"\bbar(?:rier)?\.sync", ptx)),
            serialized="serialized" in log,
        )


class Work(NamedTuple):
    """A whole program: its own kernels, and all launches, the framework's included.

    Attributes:
        bytes_moved: the arrays that each launch reads and writes, each counted once for it.
    """

    kernels: list[Kernel]
    launches: int
    bytes_moved: float


def assemble(ptx: str, ptxas: str) -> str:
    """The assembler's report."""
    (architecture,) = re.findall(r"^\.target (\w+)", ptx, re.MULTILINE)
    command = [ptxas, "-v", f"-arch={architecture}", "-", "-o", os.devnull]
    return subprocess.run(command, input=ptx, capture_output=True, text=True, check=True).stderr


def number(pattern: str, text: str) -> int:
    match = re.search(pattern, text)
    if match is None:
        raise ValueError(f"the compiler's report has changed: no {pattern!r} in {text[:2000]!r}")
    return int(match[1])
