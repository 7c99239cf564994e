"""Figure 2: recall against the bytes of state, for each family of mixers."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from based_jax import mixers, plots, sweeps, tasks, theory
from experiments import program, recall
from experiments.program import Flags, Row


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
        windows=[(32, 16), (32, 32), (32, 64)],
        based=[(32, 4), (32, 6), (32, 8)],
        based_window=0,
        mamba=[(32, 2), (32, 6), (32, 10)],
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
# Mamba starts to learn soonest at the highest.
RATES = 0.005, 0.01, 0.02
LATE, LATE_STEPS = [("Mamba", 2), ("H3", 8), ("Hyena", None)], 12_000
SOFTMAX: dict[str, Any] = {"heads": 1, "rotary_fraction": 0, "bias": True}


def plan(values: Flags, workdir: epath.Path) -> sweeps.Sweep:
    scale = values.scale
    grid = GRIDS[scale]
    points = []

    def add(name: str, width: int, size: int | None, layers: dict, **options: object) -> None:
        points.append(recall.point(scale, name, width, size, layers, **options))

    def window(keys: int) -> dict:
        return {"window": mixers.WindowConfig(window=keys, **SOFTMAX)}

    for width in grid.attention:
        attention = {"attention": mixers.AttentionConfig(dropout=0.1, **SOFTMAX)}
        add("attention", width, None, recall.CONV | attention, output_std=0.01)
    for width, reach in grid.windows:
        # The authors' window w holds the current key and w before it.
        add("window", width, reach, recall.CONV | window(reach + 1), output_std=0.01)
    for width, dim in grid.based:
        layers = recall.CONV | recall.RULES["Taylor"](dim)
        add("BASED, no window", width, dim, layers)
        if grid.based_window:
            add("BASED", width, dim, layers | window(grid.based_window))
    for width, size in grid.mamba:
        block = {"mlp": "none", "norm": "rms", "final_norm": "layer", "embedding_dropout": 0.0}
        # In a short run Mamba learns far more from its own initialisation than from the paper's.
        mamba = mixers.MambaConfig(state_dim=size, plain_init=scale == "paper")
        add("Mamba", width, size, {"mamba": mamba}, output_std=0.01, **block)
    for width in grid.h3:
        add("H3", width, width // 4, {"h3": mixers.H3Config(state_dim=width // 4)})
    for width in grid.hyena:
        hyena = mixers.HyenaConfig(filter_length=recall.longest_test(scale))
        add("Hyena", width, None, {"hyena": hyena}, output_std=0.01)
    best = [] if scale == "smoke" else ["scalar decay"]
    for name in [*best, *recall.gated_rules(scale)]:
        points += [recall.matched(scale, name, dim) for dim in recall.RULE_TAYLOR_DIMS[scale]]
    if scale == "laptop":
        return program.fair([patient(point) for point in points], RATES)
    return recall.sweep(scale, points)


def patient(point: sweeps.Point) -> sweeps.Point:
    """A model that is slow to leave the shortcut gets longer before it can be called level."""
    if (point.labels["model"], point.labels["size"]) not in LATE:
        return point
    train = dataclasses.replace(point.config.train, min_steps=LATE_STEPS)
    return point._replace(config=dataclasses.replace(point.config, train=train))


def draw(rows: list[Row], workdir: epath.Path) -> None:
    sets = recall.test_sets(rows[0])
    vocab_size = rows[0]["config"]["task"]["vocab_size"]
    tests = [tasks.MQAR(vocab_size=vocab_size, length=s["length"], pairs=s["pairs"]) for s in sets]
    sizes = np.geomspace(1, max(row["state_bytes"] for row in rows), 200)
    limit = [np.mean([theory.best_accuracy(task, 8 * size) for task in tests]) for size in sizes]
    # The bound bites far below any model's state, so it has a panel of its own.
    with plots.panels(workdir / "recall_tradeoff.png", 2, size=(4, 4.5)) as (bound, axes):
        bound.get_gridspec().set_width_ratios([1, 3.5])  # type: ignore[union-attr]
        bound.plot(sizes, limit, "--", color="0.3")
        bound.fill_between(sizes, limit, 1, color="0.9")
        bound.set(xlabel="state (bytes)", ylabel="test accuracy", ylim=(0, 1.03))
        bound.set(title="Bound for any model", xlim=(1, 4 * sizes[np.argmax(limit)]))
        plots.log_axis(bound, "x", [1, 10, 100, 1000])
        plots.draw_curves(axes, rows, recall.model_name, lambda row: row["state_bytes"])
        axes.set(xlabel="measured state (bytes)", ylim=(0, 1.03))
        axes.set(title=f"Recall of {recall.described(sets)}")
        plots.log_axis(axes, "x")


if __name__ == "__main__":
    raise SystemExit(program.sweep_main("recall_tradeoff", __doc__, plan, draw))
