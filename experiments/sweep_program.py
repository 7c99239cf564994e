"""The program around an experiment that is a sweep."""

from collections.abc import Callable
from typing import Any

import jax
from absl import flags
from etils import epath

from based_jax.data.own_files import check_plot_replaceable
from based_jax.data.training_data import open_data
from based_jax.programs import options
from based_jax.sweeps import rows as sweep_rows
from based_jax.sweeps.plots import SWEEP_PLOT, draw_sweep
from based_jax.sweeps.rows import Row
from based_jax.sweeps.runner import Point, Sweep
from based_jax.system import hosts, storage, terminal
from based_jax.system.mesh import make_mesh
from based_jax.training.metrics import Work
from based_jax.training.step import Trainer
from experiments import program
from pallas_kernels.errors import UserError


def main(
    name: str,
    summary: str | None,
    plan: Callable[[flags.FlagValues], Sweep],
    draw: Callable[[list[Row], epath.Path], None],
    define_flags: Callable[[flags.FlagValues], None] = lambda values: None,
    afterwards: Callable[[list[Row], flags.FlagValues], dict[str, Any]] = lambda rows, values: {},
    brief: bool = False,
) -> int:
    """Runs `plan(flags)`, and calls `draw(rows, workdir)` on all the rows there are.

    `afterwards` adds to the result, once the whole sweep has been trained. If `brief`, the
    plan has that scale too.
    """

    def define(values: flags.FlagValues) -> None:
        flags.DEFINE_string("rows", None, "Trains nothing, and redraws from this file.", values)
        flags.DEFINE_string("resume_from", None, "Trains only what these rows lack.", values)
        flags.DEFINE_bool("cost", False, "Trains nothing; traces, and counts FLOPs.", values)
        options.define_shares(values)
        define_flags(values)

    def run(values: flags.FlagValues, workdir: epath.Path) -> dict[str, Any]:
        if values.cost:
            return cost(plan(values))
        if draw is draw_sweep:
            check_plot_replaceable(workdir / SWEEP_PLOT)
        if values.rows:
            rows, finished = sweep_rows.read_rows(storage.resolve(values.rows)), True
            if not rows:
                raise UserError(f"{values.rows} holds no rows; give a sweep's rows.jsonl")
        else:
            options.connect_hosts(values)
            if values.resume_from:
                earlier = sweep_rows.read_rows(storage.resolve(values.resume_from))
                hosts.on_first(lambda: sweep_rows.RowFolder(workdir / "rows").adopt(earlier))
            if brief and values.scale == "laptop" and _begun_as_brief(workdir):
                terminal.warn(f"{workdir} was begun at what is now --scale=brief, and goes on so.")
                values["scale"].parse("brief")
            rows, finished = plan(values).run(workdir, values.index, values.count, values.together)
        sweep_rows.publish(rows, workdir, draw)
        # Two points may share a run.
        minutes = sum({str(row["config"]): row["seconds"] for row in rows}.values()) / 60
        more = afterwards(rows, values) if finished and not values.rows else {}
        summary = {"rows": sweep_rows.summary(rows), "finished": finished}
        return summary | {"training_minutes": minutes} | more

    scales = [*program.SCALES, *["brief"] * brief]
    return program.main(name, summary, run, define, scales=scales)


def _begun_as_brief(workdir: epath.Path) -> bool:
    """The first release called that scale `laptop`, and its configs lack this key."""
    rows = sweep_rows.RowFolder(workdir / "rows").rows
    return hosts.from_first(lambda: any("stop_gain" not in r["config"]["train"] for r in rows()))


def cost(sweep: Sweep) -> dict[str, Any]:
    """Model FLOPs, if no run stops early and no rate is added."""
    rows = [point.labels | {"flops_per_run": _traced_flops(point)} for point in sweep.points]
    runs = [max(1, len(sweep.rates)) + (not p.once) * (len(sweep.seeds) - 1) for p in sweep.points]
    total = sum(count * row["flops_per_run"] for count, row in zip(runs, rows, strict=True))
    return {"rows": rows, "runs": sum(runs), "flops": total}


def _traced_flops(point: Point) -> float:
    config = point.config
    trainer, data = Trainer(config, make_mesh(config.mesh)), open_data(config)
    longest = data.batch(data.shapes.index(max(data.shapes)), range(config.train.batch_size))
    jax.eval_shape(trainer.update, trainer.abstract_state(), longest, 0.0)
    return Work(trainer.blueprint, data, config.train.batch_size).through(config.train.steps)[1]
