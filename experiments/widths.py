"""Whether `model.base_width` keeps activations and the best learning rate still as a model widens.

Each model is trained on text at four widths, with and without it. Near its best rate a loss is
flat, and one seed's noise would choose, so every rate gets every seed.
"""

import itertools
import json
import math
import statistics

from absl import flags
from etils import epath

import based_jax
from based_jax import plots, sweeps
from experiments import program
from experiments.program import Row

MODELS = {
    "BASED": "conv,taylor,window",
    "Gated DeltaNet": "gated_deltanet",
    "Attention": "attention",
}
MODES = "base_width", "plain"
# The widths, the steps, and the rows and length of a batch.
SCALES = {
    "smoke": ((8, 16), 2, 2, 16),
    "laptop": ((16, 32, 64, 128), 200, 8, 64),
    "paper": ((256, 512, 1024, 2048), 5000, 64, 1024),
}
RATES = {
    "base_width": (0.01, 0.02, 0.04, 0.08, 0.16),
    "plain": (0.0025, 0.005, 0.01, 0.02, 0.04, 0.08),
}
# Activations are compared at one rate, which both have.
COMMON_RATE = 0.01


def define_flags(values: flags.FlagValues) -> None:
    program.define_data(values)
    flags.DEFINE_multi_enum("model", list(MODELS), list(MODELS), "Which to train.", values)


def plan(values: flags.FlagValues, workdir: epath.Path) -> sweeps.Sweep:
    widths, steps, batch_size, length = SCALES[values.scale]
    shared = [f"train.steps={steps}", f"train.batch_size={batch_size}", f"data.length={length}"]
    shared += [f"train.{key}_every={steps}" for key in ("log", "checkpoint", "diagnostics")]
    shared += [f"optimizer.warmup_steps={steps // 10}", "train.eval_tokens=32768"]
    shared += [
        f"model.mixers.{kind}.heads=2"
        for kind in ("taylor", "window", "gated_deltanet", "attention")
    ]
    # The base must itself be tuned. At 0.02 a narrow model's branches start near zero, and it
    # spends much of so short a run on a plateau.
    shared += ["model.mixers.taylor.feature_dim=8", f"model.init_scale={32 / widths[0] ** 0.5}"]
    points, is_smoke = [], values.scale == "smoke"
    for name in values.model:
        layers = [
            f"model.layers={MODELS[name]}",
            f"model.depth={max(2, len(MODELS[name].split(',')))}",
        ]
        for mode, width in itertools.product(MODES, widths):
            # At the base width the two are one model, and so share their runs.
            base = [f"model.base_width={widths[0]}"] * (mode == "base_width" and width > widths[0])
            for rate in [COMMON_RATE] if is_smoke else RATES[mode]:
                own = f"model.width={width}", f"optimizer.learning_rate={rate}"
                config = based_jax.load_config("tiny", [*shared, *layers, *own, *base])
                labels = {"model": name, "mode": mode, "width": width, "rate": rate}
                points.append(sweeps.Point(labels, program.with_data(values, config)))
    return sweeps.Sweep(points, seeds=[0] if is_smoke else [0, 1, 2])


def curves(rows: list[Row]) -> dict[tuple[str, str], dict[int, dict[float, float]]]:
    """The mean validation loss, by mode and model, then by width, and then by rate."""
    found: dict = {}
    for result in sweeps.results(rows):
        labels = result.labels
        widths = found.setdefault((labels["mode"], labels["model"]), {})
        widths.setdefault(labels["width"], {})[labels["rate"]] = result.spread("validation_loss")[0]
    return found


def by_width(rows: list[Row], values: flags.FlagValues, workdir: epath.Path) -> Row:
    """The best rate, and the size of the residual stream after the last layer at the last step."""

    def activation(row: Row) -> float:
        if not (metrics := workdir / "runs" / row["run"] / "metrics.jsonl").exists():
            return math.nan  # An adopted row has no run.
        lines = metrics.read_text().splitlines()
        return json.loads(lines[-1])[f"blocks.{len(row['layers']) - 1}.activation"]

    found, losses = [], curves(rows)
    for result in sweeps.results(row for row in rows if row["learning_rate"] == COMMON_RATE):
        line = {key: result.labels[key] for key in ("model", "mode", "width")}
        curve = losses[line["mode"], line["model"]][line["width"]]
        line |= {"best_rate": min(curve, key=curve.__getitem__), "loss": min(curve.values())}
        found.append(line | {"activation": statistics.fmean(map(activation, result.rows))})
    return {"widths": found}


def draw(rows: list[Row], workdir: epath.Path) -> None:
    panels = sorted(curves(rows).items(), key=lambda panel: panel[0][0])
    columns = -(-len(panels) // len(MODES))
    with plots.panels(workdir / "widths.png", len(panels), columns, (3.6, 3)) as grid:
        for axes, ((mode, name), widths) in zip(grid, panels, strict=True):
            for index, (width, curve) in enumerate(widths.items()):
                best, colour = min(curve, key=curve.__getitem__), f"C{index}"
                axes.plot(list(curve), [*curve.values()], ".-", c=colour, label=f"width {width}")
                axes.plot(best, curve[best], "*", c=colour, markersize=12)
            title = f"{name}, {'with' if mode == 'base_width' else 'without'} base_width"
            axes.set(xlabel="learning rate", ylabel="validation loss")
            axes.set_title(title, size=10)
            plots.log_axis(axes, "x", RATES[mode])


if __name__ == "__main__":
    raise SystemExit(program.sweep_main("widths", __doc__, plan, draw, define_flags, by_width))
