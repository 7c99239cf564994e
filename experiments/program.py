"""What the experiments share: their flags, and where their results go.

Only this module imports the library's internals, to behave on the command line as `based` does.
"""

import json
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from absl import flags
from etils import epath

from based_jax import Config, UserError, plots, sweeps
from based_jax.cli.programs import options
from based_jax.cli.programs.running import run_program
from based_jax.data import open_data
from based_jax.runs.rows import RowFolder, publish
from based_jax.runs.workdir import Workdir
from based_jax.system import hosts, storage
from based_jax.system.mesh import make_mesh
from based_jax.training.metrics import Arithmetic
from based_jax.training.step import Trainer
from pallas_kernels.core.settings import probing

FORMAT = "based-jax results"
FORMAT_VERSION = 1
SCALES = "smoke", "laptop", "paper"
Row = dict[str, Any]
Flags = flags.FlagValues
T = TypeVar("T")

define_data = options.define_data
with_data = options.with_data


def define_text(values: Flags) -> None:
    flags.DEFINE_string("data", None, "Text to train on.", values, required=True)
    flags.DEFINE_string("eval_data", None, "Held-out text.", values, required=True)


def write(path: epath.Path, text: str) -> None:
    """Writes a file of the experiment's own, and replaces no other."""
    if not path.exists() or path.read_bytes() != text.encode():
        Workdir(path.parent).write(path.name, text.encode())


def remembered(path: epath.Path, inputs: list[str], measure: Callable[[], T]) -> T:
    """What `measure` gives, stored so that a cut experiment goes on while `inputs` are the same."""
    if not path.exists() or storage.read_json(path)["inputs"] != inputs:
        path.parent.mkdir(exist_ok=True)
        storage.write_atomically(path, json.dumps({"inputs": inputs, "row": measure()}))
    return storage.read_json(path)["row"]


def finished(outcome: tuple[T, Row]) -> tuple[T, Row]:
    """Stops the experiment if a signal cut this training short, since its scores would mislead."""
    _, metrics = outcome
    if not metrics["finished"]:
        raise KeyboardInterrupt
    return outcome


def main(
    name: str,
    summary: str | None,
    run: Callable[[Flags, epath.Path], Row],
    define_flags: Callable[[Flags], None] = lambda values: None,
    args: list[str] | None = None,
    package: str = "experiments",
) -> int:
    """Calls `run(flags, workdir)`, prints its result, and stores it as results.json."""

    def define(values: Flags) -> None:
        flags.DEFINE_enum("scale", "laptop", SCALES, "How much to run.", values)
        flags.DEFINE_string("workdir", None, "Where results go.", values, required=True)
        define_flags(values)

    def run_and_store(values: Flags) -> Row:
        workdir = storage.resolve(values.workdir)
        Workdir(workdir).check_free("results.json")
        workdir.mkdir(parents=True, exist_ok=True)
        result = {"scale": values.scale} | run(values, workdir)
        storage.write_manifest(workdir / "results.json", FORMAT, FORMAT_VERSION, result)
        return result

    args = sys.argv[1:] if args is None else args
    return run_program(f"python -m {package}.{name}", summary or "", define, run_and_store, args)


def sweep_main(
    name: str,
    summary: str | None,
    plan: Callable[[Flags, epath.Path], sweeps.Sweep],
    draw: Callable[[list[Row], epath.Path], None],
    define_flags: Callable[[Flags], None] = lambda values: None,
    afterwards: Callable[[list[Row], Flags, epath.Path], Row] = lambda rows, values, workdir: {},
) -> int:
    """Runs `plan(flags, workdir)`, and calls `draw(rows, workdir)` on all the rows there are.

    `afterwards` adds to the result, once the whole sweep has been trained.
    """

    def define(values: Flags) -> None:
        flags.DEFINE_string("rows", None, "Trains nothing, and redraws from this file.", values)
        flags.DEFINE_string("resume_from", None, "Trains only what these rows lack.", values)
        flags.DEFINE_bool("cost", False, "Trains nothing; traces, and counts FLOPs.", values)
        options.define_shares(values)
        define_flags(values)

    def run(values: Flags, workdir: epath.Path) -> Row:
        if values.cost:
            return _cost(plan(values, workdir))
        if values.rows:
            rows = sweeps.read_rows(storage.resolve(values.rows))
            if not rows:
                raise UserError(f"{values.rows} holds no rows; give a sweep's rows.jsonl")
            done = True
        else:
            options.connect_hosts(values)
            if values.resume_from:
                earlier = sweeps.read_rows(storage.resolve(values.resume_from))
                hosts.on_first(lambda: RowFolder(workdir / "rows").adopt(earlier))
            sweep = plan(values, workdir)
            plot = "sweep.png" if draw is plots.draw_sweep else f"{name}.png"
            rows, done = sweep.run(workdir, values.index, values.count, values.together, [plot])
        publish(rows, workdir, draw)
        # Two points may share a run.
        minutes = sum({str(row["config"]): row["seconds"] for row in rows}.values()) / 60
        result = {"rows": sweeps.summary(rows), "finished": done, "training_minutes": minutes}
        return result | (afterwards(rows, values, workdir) if done and not values.rows else {})

    return main(name, summary, run, define)


def fair(points: list[sweeps.Point], rates: Sequence[float], **options: Any) -> sweeps.Sweep:
    """How the published comparisons run: three seeds, at the rate that a fourth has chosen."""
    return sweeps.Sweep(points, rates, (1, 2, 3), fair=True, tuning_seed=0, **options)


def _cost(sweep: sweeps.Sweep) -> Row:
    """Model FLOPs, if no run stops early and no learning rate is added."""
    rows = [point.labels | {"flops_per_run": _traced_flops(point.config)} for point in sweep.points]
    rates = max(1, len(sweep.rates))
    runs, total = 0, 0.0
    for point, row in zip(sweep.points, rows, strict=True):
        repeats = (1 if point.once else len(sweep.seeds)) - (sweep.tuning_seed is None)
        searched = _traced_flops(point.tuned_on) if point.tuned_on else row["flops_per_run"]
        runs += rates + repeats
        total += rates * searched + repeats * row["flops_per_run"]
    return {"rows": rows, "runs": runs, "flops": total}


def _traced_flops(config: Config) -> float:
    trainer = Trainer(config, make_mesh(config.mesh))
    data = open_data(config)
    longest = data.batch(data.shapes.index(max(data.shapes)), range(config.train.batch_size))
    with probing():
        jax.eval_shape(trainer.update, trainer.abstract_state(), longest, 0.0)
    arithmetic = Arithmetic(trainer.blueprint, data, config.train.batch_size)
    return arithmetic.through(config.train.steps)[1]
