"""Our GPU kernels beside flash-linear-attention's, both compiled for an H100 by one Triton.

The work is the forward and backward passes at 16 heads, in bfloat16. `make compare-kernels` sets
up both environments and runs this.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from absl import flags

from based_jax.cli.programs.running import run_program
from benchmarks.kernel_report.figures import Kernel, Work

OURS = {"taylor": ("hopper", "triton"), "delta rule": ("triton",)}


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("peer_python", sys.executable, "One with PyTorch and fla-core.", values)
    flags.DEFINE_string("peer_path", "", "Its PYTHONPATH.", values)
    flags.DEFINE_integer("batch", 8, "The rows.", 1, flag_values=values)
    flags.DEFINE_integer("length", 2048, "The tokens in a row.", 1, flag_values=values)


def run(values: flags.FlagValues) -> dict[str, Any]:
    programs, kernels = [], []
    for operation, name, work in _sides(values):
        side = {"operation": operation, "side": name}
        programs.append(side | {"launches": work.launches, "bytes_moved": work.bytes_moved})
        kernels += [side | kernel._asdict() for kernel in work.kernels]
    return {"programs": programs, "kernels": kernels}


def _sides(values: flags.FlagValues) -> Iterator[tuple[str, str, Work]]:
    from benchmarks.kernel_report import gpu, programs

    size, environment = (values.batch, values.length), os.environ | {"PYTHONPATH": values.peer_path}
    for operation, backends in OURS.items():
        for backend in backends:
            program = programs.at_training_size(operation, backend, *size)
            yield operation, backend, gpu.compiled_programs("h100", program)
        command = [values.peer_python, "-m", f"{__package__}.peer", operation, *map(str, size)]
        kernels, *totals = json.loads(subprocess.check_output(command, env=environment))
        yield operation, "flash-linear-attention", Work(list(map(Kernel._make, kernels)), *totals)


if __name__ == "__main__":
    os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_COMPILATION_CACHE="0")
    program = "python -m benchmarks.kernel_report.side_by_side"
    raise SystemExit(run_program(program, __doc__, define_flags, run, sys.argv[1:]))
