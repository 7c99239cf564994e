"""Figure 2: recall against the bytes of state, for each family of mixers."""

import itertools
from typing import NamedTuple

import numpy as np
from absl import flags
from etils import epath

from based_jax import mixers
from based_jax.config.loading import from_fields
from based_jax.config.schema import Config
from based_jax.data.task_data import TaskData
from based_jax.sweeps.plots import draw_curves
from based_jax.sweeps.rows import Row
from based_jax.sweeps.runner import Sweep
from based_jax.system import plotting
from based_jax.theory.information import best_accuracy
from experiments import recall, sweep_program, update_rules


class Grid(NamedTuple):
    """Each family's widths, or pairs of a width and its own size."""

    attention: list[int]
    windows: list[tuple[int, int]]
    based: list[tuple[int, int]]
    based_window: int
    mamba: list[tuple[int, int]]
    h3: list[int]
    hyena: list[int]


GRIDS = {
    "smoke": Grid([8], [(8, 2)], [(8, 2)], 2, [], [], []),
    "laptop": Grid(
        attention=[32],
        windows=[(32, 8), (32, 32), (32, 64)],
        based=[(32, 4), (32, 8)],
        based_window=4,
        mamba=[(32, 8)],
        h3=[32],
        hyena=[32],
    ),
    "paper": Grid(
        attention=[64, 128],
        windows=[(128, 8 << n) for n in range(8)],
        based=list(itertools.product([48, 64, 128], [8, 16, 24])),
        based_window=64,
        mamba=list(itertools.product([64, 128, 256], [8, 16, 24])),
        h3=[64, 128, 256],
        hyena=[64, 128, 256],
    ),
}
GRIDS["brief"] = GRIDS["laptop"]._replace(
    based=[(32, 3), (32, 6), (32, 12)], mamba=[(32, 2), (32, 8)], h3=[16, 32], hyena=[16, 32]
)


def plan(values: flags.FlagValues) -> Sweep:
    scale, grid, conv = values.scale, GRIDS[values.scale], recall.CONV
    longest = TaskData(recall.base(scale)).longest_test
    points = []

    def add(name: str, width: int, size: int | None, layers: list, **options: object) -> None:
        points.append(recall.point(scale, name, width, size, layers, **options))

    for width in grid.attention:
        add("attention", width, None, [conv, recall.attention(dropout=0.1)], output_std=0.01)
    for width, reach in grid.windows:
        # The authors' window w holds the current key and w before it.
        add("window", width, reach, [conv, recall.window(window=reach + 1)], output_std=0.01)
    for width, dim in grid.based:
        taylor, window = recall.taylor(feature_dim=dim), recall.window(window=grid.based_window)
        add("BASED, no window", width, dim, [conv, taylor])
        add("BASED", width, dim, [conv, taylor, window])
    for width, size in grid.mamba:
        block = {"mlp": "none", "norm": "rms", "final_norm": "layer", "embedding_dropout": 0.0}
        # In a short run Mamba learns far more from its own initialisation than from the paper's.
        mamba = mixers.MambaConfig(size, plain_init=scale == "paper")
        add("Mamba", width, size, [mamba] * 2, output_std=0.01, **block)
    for width in grid.h3:
        add("H3", width, width // 4, [mixers.H3Config(width // 4)] * 2)
    for width in grid.hyena:
        add("Hyena", width, None, [mixers.HyenaConfig(longest)] * 2, output_std=0.01)
    for name in update_rules.gated(scale):
        points += [update_rules.matched(scale, name, d) for d in update_rules.TAYLOR_DIMS[scale]]
    return recall.sweep(scale, points)


@plotting.styled()
def draw(rows: list[Row], workdir: epath.Path) -> None:
    # The bound bites far below any model's state, so it has a panel of its own.
    figure, _ = plotting.new_figure(panel_size=(9, 4.5))
    figure.clear()
    bound, axes = figure.subplots(1, 2, sharey=True, width_ratios=[1, 3.5])
    draw_curves(axes, rows, recall.model_name, lambda row: row["state_bytes"])
    tasks = [v.task for v in TaskData(from_fields(Config, rows[0]["config"])).test]
    sizes = np.geomspace(1, max(row["state_bytes"] for row in rows), 200)
    limit = [np.mean([best_accuracy(task, 8 * size) for task in tasks]) for size in sizes]
    bound.plot(sizes, limit, "--", color="0.3")
    bound.fill_between(sizes, limit, 1, color="0.9")
    bound.set(xscale="log", xlabel="state (bytes)", ylabel="test accuracy", ylim=(0, 1.03))
    bound.set(title="Bound for any model", xlim=(1, 4 * sizes[np.argmax(limit)]))
    axes.set(xscale="log", xlabel="measured state (bytes)", ylim=(0, 1.03))
    axes.set(title=f"Recall of {recall.describe_sets(rows[0])}")
    plotting.plain_log_labels(axes.xaxis)
    bound.xaxis.set_major_formatter("{x:g}")
    figure.legend(loc="outside right upper")
    plotting.save_figure(figure, workdir / "recall_tradeoff.png")


if __name__ == "__main__":
    raise SystemExit(sweep_program.main("recall_tradeoff", __doc__, plan, draw, brief=True))
