"""Accuracy against the size of the table, for one layer of each kind, with the bounds drawn in."""

from typing import NamedTuple

from absl import flags
from etils import epath

from based_jax.sweeps.plots import draw_curves
from based_jax.sweeps.rows import Row
from based_jax.sweeps.runner import Point, Sweep
from based_jax.system import plotting
from based_jax.tasks import Evaluation, PermutationComposition, TwoSum
from based_jax.tasks.tables import TableTask
from based_jax.theory import information
from experiments import sweep_program
from experiments.fitting import fitted


class Scale(NamedTuple):
    sizes: list[int]
    changes: list[str]
    rates: list[float]
    seeds: list[int]


SCALES = {
    "smoke": Scale([4], ["model.width=8", "train.steps=2", "examples.test_count=4"], [1e-2], [0]),
    "laptop": Scale([4, 8, 16], ["examples.test_count=256", "train.steps=1000"], [5e-3], [0, 1, 2]),
    "paper": Scale(
        [16, 64, 256, 1024, 4096],
        ["model.width=64", "train.steps=30_000", "train.batch_size=128", "train.eval_every=1000"],
        [1e-3, 3e-3, 1e-2],
        [0, 1, 2],
    ),
}
MIXERS = {"full": "attention", "linear": "linear", "log-linear": "log_linear", "sparse": "sparse"}
TITLES = {"evaluation": "Evaluation", "permutation": "Permutations", "two_sum": "2-Sum, M = 4n"}


def tasks(size: int) -> list[TableTask]:
    """2-Sum has the definition's M = O(n): at n², a small model rarely meets a number twice."""
    return [Evaluation(size, size), PermutationComposition(size), TwoSum(size, 4 * size, size)]


def plan(values: flags.FlagValues) -> Sweep:
    scale = SCALES[values.scale]
    points = [
        Point(
            {"task": task.kind, "mixer": name, "size": size},
            fitted("lookup", scale.changes, task, [kind]),
        )
        for size in scale.sizes
        for task in tasks(size)
        for name, kind in MIXERS.items()
    ]
    return Sweep(points[1::5] if values.scale == "smoke" else points, scale.rates, scale.seeds)


@plotting.styled()
def draw(rows: list[Row], workdir: epath.Path) -> None:
    figure, panels = plotting.new_figure(6)
    for index, (kind, title) in enumerate(TITLES.items()):
        accuracy, state = panels[index], panels[3 + index]
        own = [row for row in rows if row["point"]["task"] == kind]
        sizes = sorted({row["point"]["size"] for row in own})
        lines = lambda row: row["point"]["mixer"], lambda row: row["point"]["size"]
        draw_curves(accuracy, own, *lines)
        draw_curves(state, own, *lines, lambda row: 8 * row["state_bytes"])
        needed = [_exact_bits(tasks(size)[index]) for size in sizes]
        state.plot(sizes, needed, "_--", color="0.3", label="needed for exact answers")
        accuracy.plot(sizes, [0.5 if kind == "two_sum" else 1 / n for n in sizes], ":", color="0.3")
        accuracy.set(title=title, ylabel="test accuracy (dotted: chance)", ylim=(0, 1.03))
        state.set(yscale="log", ylabel="measured state (bits)")
        plotting.plain_log_labels(state.yaxis)
        for axes in accuracy, state:
            axes.set(xscale="log", xlabel="table size n")
            axes.set_xticks(sizes, list(map(str, sizes)))
            axes.minorticks_off()
    figure.legend(*panels[3].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    plotting.save_figure(figure, workdir / "state_limits.png")


def _exact_bits(task: TableTask) -> float:
    size = task.size
    if isinstance(task, TwoSum):  # Every set of numbers answers some query in its own way.
        return information.log2_value_sets(task.universe, size)
    return information.EXACT_BITS[task.kind][1](size)


if __name__ == "__main__":
    raise SystemExit(sweep_program.main("state_limits", __doc__, plan, draw))
