"""Figure 3: linear attention's feature maps, against state and against parameters."""

import operator
from typing import Any

from etils import epath

from based_jax import mixers, plots, sweeps
from experiments import program, recall
from experiments.program import Flags, Row

MAPS: dict[str, Any] = {
    "PosELU": "pos_elu",
    "ReLU": "relu",
    "Square": "square",
    "Identity": "identity",
    "CosFormer": "cosformer",
    "Performer": "performer",
}
WIDTHS = {"smoke": [8], "laptop": [32], "paper": list(range(64, 513, 64))}
TAYLOR_DIMS = {"smoke": [2], "laptop": [6], "paper": [16, 24]}
PERFORMER_FEATURES = {"smoke": 8, "laptop": 64, "paper": 256}
SIZES = {"state_bytes": "measured state (bytes)", "parameters": "parameters"}


def plan(values: Flags, workdir: epath.Path) -> sweeps.Sweep:
    scale = values.scale
    rivals = {f"Taylor, d' = {dim}": recall.RULES["Taylor"](dim) for dim in TAYLOR_DIMS[scale]}
    for name in ["PosELU"] if scale == "smoke" else MAPS:
        mixer = mixers.LinearConfig(
            heads=1,
            feature_map=MAPS[name],
            cosformer_length=recall.longest_test(scale),
            performer_features=PERFORMER_FEATURES[scale],
        )
        rivals[name] = {"linear": mixer}
    points = [
        recall.point(scale, name, width, None, recall.CONV | layer)
        for name, layer in rivals.items()
        for width in WIDTHS[scale]
    ]
    dim = recall.RULE_TAYLOR_DIMS[scale][-1]
    points += [recall.matched(scale, name, dim) for name in recall.gated_rules(scale)]
    return recall.sweep(scale, points)


def draw(rows: list[Row], workdir: epath.Path) -> None:
    title = f"Recall of {recall.described(recall.test_sets(rows[0])[-1:])}"
    with plots.panels(workdir / "feature_maps.png", 2) as panels:
        for axes, (key, label) in zip(panels, SIZES.items(), strict=True):
            size = operator.itemgetter(key)
            plots.draw_curves(axes, rows, recall.model_name, size, f"{recall.HARDEST}.accuracy")
            axes.set(title=title, xlabel=label, ylabel="test accuracy", ylim=(0, 1.03))
            plots.log_axis(axes, "x")


if __name__ == "__main__":
    raise SystemExit(program.sweep_main("feature_maps", __doc__, plan, draw))
