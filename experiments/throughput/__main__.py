"""Times the kernels and whole models, beside their peers and a floor from the same run."""

import importlib.metadata
import json
import os
import sys
from typing import Any

import jax
from absl import flags
from etils import epath

from based_jax import storage
from experiments import program
from experiments.throughput import plots
from experiments.throughput.suites import BENCHMARKS, SCALES
from experiments.throughput.timing import Machine, Row
from pallas_kernels.errors import UserError


def define_flags(values: flags.FlagValues) -> None:
    usual = [name for name in BENCHMARKS if name not in ("mixers", "headline", "tiles")]
    text = f"Any of {', '.join(BENCHMARKS)}. `tiles` sweeps the kernels' tile sizes."
    flags.DEFINE_list("benchmarks", usual, text, values)


def run(values: flags.FlagValues, workdir: epath.Path) -> dict[str, Any]:
    if unknown := set(values.benchmarks) - set(BENCHMARKS):
        raise UserError(f"no benchmark {min(unknown)}; use {', '.join(BENCHMARKS)}")
    # A cached executable would hide the time that compiling takes.
    jax.config.update("jax_enable_compilation_cache", False)
    scale = SCALES[values.scale]
    machine = Machine.probe(scale.probe_size, scale.dtype)
    rows: list[Row] = []
    for name in values.benchmarks:
        for heat in BENCHMARKS[name](scale):
            try:
                timed = machine.race(list(heat()), scale.rounds)
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                print(f"WARNING: a heat of {name} does not fit in memory", file=sys.stderr)
                continue
            rows += [{"benchmark": name} | row for row in timed]
            # Kept as they come, so that a run cut short loses nothing.
            lines = "".join(json.dumps(row) + "\n" for row in rows)
            storage.write_atomically(workdir / "rows.jsonl", lines)
    installed = {d.name: d.version for d in importlib.metadata.distributions()}
    return {
        "device": jax.devices()[0].device_kind,
        "cpu_cores": os.cpu_count(),
        "dtype": scale.dtype,
        **{name: installed[name] for name in ("jax", "torch", "fla-core") if name in installed},
        "rows": rows,
        "plots": plots.draw(rows, workdir),
    }


if __name__ == "__main__":
    raise SystemExit(program.main("throughput", __doc__, run, define_flags))
