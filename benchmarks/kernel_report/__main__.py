"""Registers, spills and matrix instructions of the GPU kernels, and bundles of the TPU ones."""

import importlib
import os
import sys
from typing import Any

from absl import flags

from based_jax.programs.running import run_program

MODULES = {"tpu": "tpu", "hopper": "gpu", "triton": "triton"}


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_multi_enum("backend", list(MODULES), list(MODULES), "What to report on.", values)


def run(values: flags.FlagValues) -> dict[str, Any]:
    return {
        name: importlib.import_module(f"benchmarks.kernel_report.{MODULES[name]}").rows()
        for name in values.backend
    }


if __name__ == "__main__":
    # No device is wanted, and a cached executable would leave no report.
    os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_COMPILATION_CACHE="0")
    program = "python -m benchmarks.kernel_report"
    raise SystemExit(run_program(program, __doc__, define_flags, run, sys.argv[1:]))
