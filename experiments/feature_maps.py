"""Figure 3: linear attention's feature maps, against state and against parameters."""

from typing import Any

from absl import flags
from etils import epath

from based_jax import mixers
from based_jax.data.task_data import TaskData
from based_jax.sweeps.plots import draw_curves
from based_jax.sweeps.rows import Row
from based_jax.sweeps.runner import Sweep
from based_jax.system import plotting
from experiments import recall, sweep_program, update_rules

MAPS: dict[str, Any] = {
    "PosELU": "pos_elu",
    "ReLU": "relu",
    "Square": "square",
    "Identity": "identity",
    "CosFormer": "cosformer",
    "Performer": "performer",
}
WIDTHS = {"smoke": [8], "brief": [16, 32, 48], "laptop": [32], "paper": list(range(64, 513, 64))}
TAYLOR_DIMS = {"smoke": [2], "brief": [8], "laptop": [8], "paper": [16, 24]}
PERFORMER_FEATURES = {"smoke": 8, "brief": 64, "laptop": 64, "paper": 256}


def plan(values: flags.FlagValues) -> Sweep:
    scale = values.scale
    longest = TaskData(recall.base(scale)).longest_test
    rivals: dict[str, Any] = {
        f"Taylor, d' = {dim}": recall.taylor(feature_dim=dim) for dim in TAYLOR_DIMS[scale]
    }
    for name in list(MAPS)[: 1 if scale == "smoke" else None]:
        rivals[name] = mixers.LinearConfig(1, MAPS[name], None, longest, PERFORMER_FEATURES[scale])
    points = [
        recall.point(scale, name, width, None, [recall.CONV, mixer])
        for name, mixer in rivals.items()
        for width in WIDTHS[scale]
    ]
    dim = update_rules.TAYLOR_DIMS[scale][-1]
    points += [update_rules.matched(scale, name, dim) for name in update_rules.gated(scale)]
    return recall.sweep(scale, points)


@plotting.styled()
def draw(rows: list[Row], workdir: epath.Path) -> None:
    figure, panels = plotting.new_figure(2)
    labels = {"state_bytes": "measured state (bytes)", "parameters": "parameters"}
    for axes, (key, label) in zip(panels, labels.items(), strict=True):
        draw_curves(
            axes,
            rows,
            recall.model_name,
            lambda row: row[key],  # noqa: B023
            lambda row: recall.hardest(row)["accuracy"],
        )
        axes.set(xscale="log", xlabel=label, ylabel="test accuracy", ylim=(0, 1.03))
        plotting.readable_log_labels(axes.xaxis)
    figure.suptitle(f"Recall of {recall.describe_sets(rows[0], slice(-1, None))}")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
    plotting.save_figure(figure, workdir / "feature_maps.png")


if __name__ == "__main__":
    raise SystemExit(sweep_program.main("feature_maps", __doc__, plan, draw, brief=True))
