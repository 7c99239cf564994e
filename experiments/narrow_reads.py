"""The hierarchy's mechanism: two hops, where a full layer reads fewer bits than a table has.

F is one head of full attention whose read is rounded, and R is a `RoundedMemory`.
"""

import dataclasses

from etils import epath

from based_jax import plots, sweeps
from based_jax.tasks import Hops
from experiments import hops_sweep, program
from experiments.fitting import fitted
from experiments.program import Flags, Row
from experiments.rounded_memory import RoundedReadConfig

_TASK = ["task.steps=2", "examples.train=[{deepest: 1, count: 6400}, {count: 2_000_000}]"]
_LEVEL = ["train.steps=16_000", "train.min_steps=2400", "train.stop_gain=0.03"]
# The values that a table's entry may take, and changes to the preset.
SCALES = {
    "smoke": ([2], ["model.width=8", "train.steps=2", "examples.test_count=4"]),
    "laptop": ([4, 8], _LEVEL),
    "paper": ([16, 32, 64], [*_LEVEL, "model.width=256", "train.steps=100_000"]),
}
RATES = 0.004, 0.008
READ = RoundedReadConfig(heads=1, rotary_fraction=0)
MODELS = {
    "FF": ("FF", hops_sweep.SMALL),
    "FRR, small state": ("FRR", hops_sweep.SMALL),
    "FRR, large state": ("FRR", hops_sweep.LARGE),
}
TWO_HOPS = "test_sets.0.by_step.1"
KINDS = {"F": "read", "R": "memory"}


def plan(values: Flags, workdir: epath.Path) -> sweeps.Sweep:
    sizes, changes = SCALES[values.scale]
    points = []
    for size in sizes:
        task = Hops(steps=2, size=size)
        for name, (layout, memory) in MODELS.items():
            if memory is hops_sweep.LARGE and size != sizes[-1]:
                continue  # It is a control, which the hardest size shows.
            memory = dataclasses.replace(memory, period=task.entries)
            layers = [KINDS[letter] for letter in layout]
            config = fitted("hops", [*_TASK, *changes], task, layers, read=READ, memory=memory)
            points.append(sweeps.Point({"model": name, "size": size}, config))
    if values.scale == "smoke":
        return sweeps.Sweep(points[:2], RATES[:1])
    return program.fair(points, RATES)


def shortcut(size: int) -> float:
    """At two hops, the accuracy of skipping the first."""
    task = Hops(steps=2, size=size)
    examples = task.sample(4096, seed=0)
    (guesses,) = task.shortcuts(examples.tokens).values()
    answers = guesses[:, -examples.answers.shape[1] :]
    return task.score(examples, answers)["by_step"][1]


def draw(rows: list[Row], workdir: epath.Path) -> None:
    sizes = sorted({row["point"]["size"] for row in rows})
    with plots.panels(workdir / "narrow_reads.png", len(sizes), size=(5, 2.6)) as panels:
        for axes, size in zip(panels, sizes, strict=True):
            own = sweeps.results(row for row in rows if row["point"]["size"] == size)
            plots.draw_bars(axes, {one.labels["model"]: one for one in own}, TWO_HOPS)
            axes.axvline(shortcut(size), linestyle=":", color="0.3", label="skipping a hop")
            axes.set(
                title=f"Tables of {size} values", xlabel="accuracy at two hops", xlim=(0, 1.05)
            )


if __name__ == "__main__":
    raise SystemExit(program.sweep_main("narrow_reads", __doc__, plan, draw))
