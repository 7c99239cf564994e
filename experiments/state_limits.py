"""Accuracy against the size of the table, for one layer of each kind, with the bounds drawn in."""

import math
from typing import NamedTuple

from etils import epath

from based_jax import plots, sweeps, theory
from based_jax.sweeps import Point, Sweep
from based_jax.tasks import Evaluation, PermutationComposition, Task, TwoSum
from experiments import program
from experiments.fitting import fitted
from experiments.program import Flags, Row


class Scale(NamedTuple):
    sizes: list[int]
    changes: list[str]
    rates: list[float]


_LEVEL = ["optimizer.kind=muon", "optimizer.schedule=wsd", "optimizer.final_fraction=0"]
_LEVEL += ["train.steps=12_000", "train.min_steps=1500", "train.stop_gain=0.05"]
SCALES = {
    "smoke": Scale([4], ["model.width=8", "train.steps=2", "examples.test_count=4"], [1e-2]),
    "laptop": Scale([16], [*_LEVEL, "examples.test_count=256"], [5e-3, 1e-2]),
    "paper": Scale(
        [16, 64, 256, 1024, 4096],
        ["model.width=64", "train.steps=30_000", "train.batch_size=128", "train.eval_every=1000"],
        [1e-3, 3e-3, 1e-2],
    ),
}
MIXERS = {"full": "attention", "linear": "linear", "log-linear": "log_linear", "sparse": "sparse"}
NEEDED = "needed for exact answers"
TITLES = {"evaluation": "Evaluation", "permutation": "Permutations", "two_sum": "2-Sum, M = 4n"}


def tasks(size: int) -> list[Task]:
    """2-Sum has the definition's M = O(n): at n², a small model rarely meets a number twice."""
    return [
        Evaluation(size=size, queries=size),
        PermutationComposition(size=size),
        TwoSum(size=size, modulus=4 * size, queries=size),
    ]


def plan(values: Flags, workdir: epath.Path) -> Sweep:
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
    if values.scale == "smoke":
        return Sweep(points[1::5], scale.rates)
    return program.fair(points, scale.rates)


def draw(rows: list[Row], workdir: epath.Path) -> None:
    rows = [row | {"state_bits": 8 * row["state_bytes"]} for row in rows]
    with plots.panels(workdir / "state_limits.png", 6) as panels:
        for index, (kind, title) in enumerate(TITLES.items()):
            accuracy, state = panels[index::3]
            own = [row for row in rows if row["point"]["task"] == kind]
            sizes = sorted({row["point"]["size"] for row in own})
            chance = [0.5 if kind == "two_sum" else 1 / size for size in sizes]
            needed = [_exact_bits(tasks(size)[index]) for size in sizes]
            accuracy.set_title(title)
            if len(sizes) == 1:
                results = {result.labels["mixer"]: result for result in sweeps.results(own)}
                plots.draw_bars(accuracy, results)
                accuracy.axvline(chance[0], linestyle=":", color="0.3", label="chance")
                accuracy.set_xlim(0, 1.05)
                plots.draw_bars(state, results, "state_bits")
                state.axvline(needed[0], linestyle="--", color="0.3", label=NEEDED)
                state.set(xlabel="measured state (bits)", xlim=(10, None))
                plots.log_axis(state, "x")
                continue
            for axes, y in (accuracy, "test_accuracy"), (state, "state_bits"):
                plots.draw_curves(
                    axes, own, lambda r: r["point"]["mixer"], lambda r: r["point"]["size"], y
                )
                axes.set_xlabel("table size n")
                plots.log_axis(axes, "x", sizes)
            accuracy.plot(sizes, chance, ":", color="0.3", label="chance")
            accuracy.set_ylim(0, 1.03)
            state.plot(sizes, needed, "_--", color="0.3", label=NEEDED)
            state.set_ylabel("measured state (bits)")
            plots.log_axis(state, "y")


def _exact_bits(task: Task) -> float:
    if isinstance(task, TwoSum):  # Every set of numbers answers some query in its own way.
        return math.log2(sum(math.comb(task.universe, n) for n in range(1, task.size + 1)))
    return theory.table_bits(task)


if __name__ == "__main__":
    raise SystemExit(program.sweep_main("state_limits", __doc__, plan, draw))
