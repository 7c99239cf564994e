"""`based sweep`."""

import itertools
import json
from typing import Any

from absl import flags

from based_jax.programs import options
from pallas_kernels.errors import UserError

MAX_POINTS = 10_000


def define_flags(values: flags.FlagValues) -> None:
    text = "A preset's name or a YAML file; repeat it to compare several."
    flags.DEFINE_multi_string("config", None, text, values, required=True)
    flags.DEFINE_multi_string("set", [], "Overrides for every run.", values)
    text = "A key and its values, as in model.width=32,64; several give every combination."
    flags.DEFINE_multi_string("vary", [], text, values)
    flags.DEFINE_list("rates", [], "Learning rates to choose among, on validation data.", values)
    flags.DEFINE_list("seeds", ["0"], "The first tries every rate; the rest the best.", values)
    text = "The sweep's folder. The same command resumes it."
    flags.DEFINE_string("workdir", None, text, values, required=True)
    options.define_data(values, test=True)
    options.define_shares(values)


def run(values: flags.FlagValues) -> dict[str, Any]:
    from based_jax.config.loading import load_config
    from based_jax.data.own_files import check_plot_replaceable
    from based_jax.sweeps import plots, rows, runner
    from based_jax.system import hosts, storage

    points = [
        runner.Point(
            ({"config": name} if len(values.config) > 1 or not changes else {}) | changes,
            options.with_data(values, load_config(name, [*values.set, *_overrides(changes)])),
        )
        for name in values.config
        for changes in _grid(values.vary)
    ]
    rates, seeds = _numbers(values, "rates", float), _numbers(values, "seeds", int)
    options.connect_hosts(values)
    workdir = storage.resolve(values.workdir)
    hosts.on_first(lambda: check_plot_replaceable(workdir / plots.SWEEP_PLOT))
    sweep = runner.Sweep(points, rates, seeds)
    results, finished = sweep.run(workdir, values.index, values.count, values.together)
    rows.publish(results, workdir, plots.draw_sweep)
    return {"points": rows.summary(results), "finished": finished, "workdir": str(workdir)}


def _grid(axes: list[str]) -> list[dict[str, Any]]:
    from based_jax.config.yaml_text import parse_yaml

    choices, size = {}, 1
    for axis in axes:
        key, _, text = axis.partition("=")
        options = parse_yaml(f"[{text}]", f"--vary={key}")
        if key in ("optimizer.learning_rate", "train.seed", "data.seed"):
            raise UserError(f"vary {key} with --rates or --seeds")
        if not options or key in choices:
            raise UserError(f"--vary looks like model.width=32,64, once for a key; not {axis!r}")
        choices[key], size = options, size * len(options)
    if size > MAX_POINTS:
        raise UserError(f"{size:,} combinations are past the limit of {MAX_POINTS:,}; vary less")
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]


def _overrides(changes: dict[str, Any]) -> list[str]:
    return [f"{key}={json.dumps(value, default=str)}" for key, value in changes.items()]


def _numbers(values: flags.FlagValues, name: str, kind: type) -> list[Any]:

    try:
        return [kind(text) for text in getattr(values, name)]
    except ValueError as error:
        raise UserError(f"--{name} takes numbers with commas between: {error}") from None
