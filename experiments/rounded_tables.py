"""One recurrent layer whose state has from a quarter to four times a table's bits, beside Fano."""

import numpy as np
from etils import epath

from based_jax import plots, sweeps, theory
from based_jax.tasks import Evaluation, PermutationComposition, Task
from experiments import program
from experiments.fitting import fitted
from experiments.program import Flags, Row
from experiments.rounded_memory import RoundedMemoryConfig

_LEVEL = ["train.steps=12_000", "train.min_steps=1000", "train.stop_gain=0.03"]
_LEVEL += ["optimizer.kind=muon", "optimizer.schedule=wsd", "optimizer.final_fraction=0"]
# The table's size, and changes to the preset.
SCALES = {
    "smoke": (4, ["model.width=8", "train.steps=2", "examples.test_count=4"]),
    "laptop": (8, [*_LEVEL, "examples.test_count=512"]),
    "paper": (32, [*_LEVEL, "model.width=256", "train.steps=100_000", "train.batch_size=256"]),
}
SHARES = 0.25, 0.5, 1, 2, 4
BITS = 2
RATES = 0.005, 0.01, 0.02
TITLES = {"evaluation": "Evaluation", "permutation": "Permutations"}


def tasks(size: int) -> list[Task]:
    return [Evaluation(size=size, queries=size), PermutationComposition(size=size)]


def plan(values: Flags, workdir: epath.Path) -> sweeps.Sweep:
    size, changes = SCALES[values.scale]
    points = []
    for task in tasks(size):
        for share in SHARES:
            numbers = max(1, round(share * theory.table_bits(task) / BITS))
            memory = RoundedMemoryConfig(1, 1, bits=BITS, period=size, heads=numbers)
            labels = {"task": task.kind, "size": size, "bits": memory.state_bits}
            config = fitted("lookup", changes, task, ["memory"], memory=memory)
            points.append(sweeps.Point(labels, config))
    if values.scale == "smoke":
        return sweeps.Sweep(points[2::5], RATES[:1])
    return program.fair(points, RATES)


def draw(rows: list[Row], workdir: epath.Path) -> None:
    size = rows[0]["point"]["size"]
    with plots.panels(workdir / "rounded_tables.png", 2) as panels:
        for axes, task in zip(panels, tasks(size), strict=True):
            own = [row for row in rows if row["point"]["task"] == task.kind]
            if not own:
                continue
            sizes = sorted({row["point"]["bits"] for row in own})
            plots.draw_curves(axes, own, lambda row: "trained", lambda row: row["point"]["bits"])
            bits = np.geomspace(sizes[0], sizes[-1], 100)
            limit = [theory.best_accuracy(task, x) for x in bits]
            axes.plot(bits, limit, "--", color="0.3", label="Fano's bound for any model")
            axes.axhline(1 / size, ls=":", color="0.3", label="a blind guess")
            title = f"{TITLES[task.kind]}: a table of {theory.table_bits(task):.3g} bits"
            axes.set(title=title, xlabel="state (bits)", ylim=(0, 1.03))
            plots.log_axis(axes, "x", sizes)


if __name__ == "__main__":
    raise SystemExit(program.sweep_main("rounded_tables", __doc__, plan, draw))
