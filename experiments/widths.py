"""Whether `model.base_width` keeps activations and the best learning rate still as a model widens.

Each model is trained on text at four widths, with and without it, and its rates are searched alike.
"""

import json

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
RATES = 0.01, 0.02, 0.04
# Activations are compared at one rate, which every search tries.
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
    points = []
    for name in values.model:
        layers = [
            f"model.layers={MODELS[name]}",
            f"model.depth={max(2, len(MODELS[name].split(',')))}",
        ]
        for mode in MODES:
            for width in widths:
                # At the base width the two are one model, and so share their runs.
                base = [f"model.base_width={widths[0]}"] * (
                    mode == "base_width" and width > widths[0]
                )
                config = based_jax.load_config(
                    "tiny", [*shared, *layers, f"model.width={width}", *base]
                )
                labels = {"model": name, "mode": mode, "width": width}
                points.append(
                    sweeps.Point(labels, program.with_data(values, config), fixed_steps=True)
                )
    return sweeps.Sweep(points, RATES, fair=values.scale != "smoke")


def activations(rows: list[Row], values: flags.FlagValues, workdir: epath.Path) -> Row:
    """The size of the residual stream after the last layer, at the last step."""
    found = []
    for row in (row for row in rows if row["learning_rate"] == COMMON_RATE):
        last = json.loads(
            (workdir / "runs" / row["run"] / "metrics.jsonl").read_text().splitlines()[-1]
        )
        found.append(
            row["point"] | {"size": last.get(f"blocks.{len(row['layers']) - 1}.activation")}
        )
    return {"activations": found}


def draw(rows: list[Row], workdir: epath.Path) -> None:
    names = list(dict.fromkeys(row["point"]["model"] for row in rows))
    panels = [(mode, name) for mode in MODES for name in names]
    with plots.panels(workdir / "widths.png", len(panels), len(names), (3.6, 3)) as grid:
        for axes, (mode, name) in zip(grid, panels, strict=True):
            own = [
                r
                for r in rows
                if (r["point"]["mode"], r["point"]["model"]) == (mode, name) and r["validation"]
            ]
            for index, width in enumerate(sorted({row["point"]["width"] for row in own})):
                curve = sorted(
                    (r["learning_rate"], r["validation"]["loss"])
                    for r in own
                    if r["point"]["width"] == width
                )
                axes.plot(
                    *zip(*curve, strict=True), ".-", color=f"C{index}", label=f"width {width}"
                )
                axes.plot(
                    *min(curve, key=lambda point: point[1]), "*", color=f"C{index}", markersize=12
                )
            axes.set(xlabel="learning rate", ylabel="validation loss")
            axes.set_title(
                f"{name}, {'with' if mode == 'base_width' else 'without'} base_width", size=10
            )
            plots.log_axis(axes, "x")


if __name__ == "__main__":
    raise SystemExit(program.sweep_main("widths", __doc__, plan, draw, define_flags, activations))
