"""Three hops, by the number of full layers and the bits that recurrent ones may carry.

A layout is spelt with F for a full layer and R for a `RoundedMemory`.
"""

import dataclasses
import itertools
import statistics
from typing import NamedTuple

from absl import flags
from etils import epath

from based_jax.sweeps.plots import draw_doubts
from based_jax.sweeps.rows import Row, chosen
from based_jax.sweeps.runner import Point, Sweep
from based_jax.system import plotting
from based_jax.tasks import Hops
from based_jax.theory.information import table_bits
from experiments.fitting import fitted
from experiments.rounded_memory import RoundedMemoryConfig


class Scale(NamedTuple):
    size: int
    changes: list[str]
    rates: list[float]
    seeds: list[int]
    fair: bool


_FAIR = ["train.steps=12_000", "train.min_steps=2400", "train.stop_gain=0.02"]
_WIDE = ["model.width=256", "model.mlp_width=null", "model.init_scale=3", "train.batch_size=256"]
_LONG = ["train.steps=100_000", "train.eval_every=1000"]
SCALES = {
    "smoke": Scale(3, ["model.width=8", "train.steps=2", "examples.test_count=4"], [], [0], False),
    "brief": Scale(4, [], [], [0, 1, 2], False),
    "laptop": Scale(4, _FAIR, [4e-3, 8e-3], [0, 1, 2, 3, 4], True),
    "paper": Scale(16, [*_WIDE, *_LONG], [1e-3, 2e-3], [0, 1, 2, 3, 4], True),
}
KINDS = {"F": "attention", "R": "memory"}
SMALL, LARGE = RoundedMemoryConfig(1, 1, 2), RoundedMemoryConfig(12, 4, 8)
QUESTIONS = {
    "depth": [("FFF", SMALL), ("FF", SMALL), ("F", SMALL)],
    "stand-ins": [("FRR", SMALL), ("RRR", SMALL)],
    "placement": [("FRFR", SMALL)],
    "state": [("RRR", LARGE)],
    "control": [("RRR", SMALL)],
}
TITLES = {
    "depth": "Full layers alone",
    "stand-ins": "A state smaller than the tables",
    "placement": "The same state, with two full layers",
    "state": "A state larger than the tables",
    "control": "The small state, and tables that fit it",
}
CONTROL_SIZE, SOLVED = 2, 0.95


def plan(values: flags.FlagValues) -> Sweep:
    scale = SCALES[values.scale]

    def point(question: str, layout: str, memory: RoundedMemoryConfig) -> Point:
        task = Hops(size=CONTROL_SIZE if question == "control" else scale.size)
        memory = dataclasses.replace(memory, period=task.entries)
        config = fitted("hops", scale.changes, task, [KINDS[c] for c in layout], memory=memory)
        bits = layout.count("R") * memory.state_bits
        variant = f"{bits:,} bits for {table_bits(task):.0f}" if bits else ""
        labels = {"question": question, "layout": layout, "steps": task.steps, "variant": variant}
        return Point(labels, config)

    points = [point(question, *one) for question, asked in QUESTIONS.items() for one in asked]
    points = points[2:4] if values.scale == "smoke" else points
    return Sweep(points, scale.rates, scale.seeds, fair=scale.fair)


def verdict(seeds: list[Row], points: list[list[Row]]) -> str:
    """A failure says something of a layout only if it learns an easier task."""
    labels, solved = seeds[0]["point"], _solved(seeds, -1)
    text = f"{solved} of {len(seeds)} seeds solve it"
    if 2 * solved > len(seeds):
        return text
    for control in points:
        alike = control[0]["point"]["layout"] == labels["layout"] and _memory(control) == _memory(
            seeds
        )
        if alike and 2 * _solved(control, -1) > len(control):
            return f"{text}; learns smaller tables"
    if 2 * _solved(seeds, 0) > len(seeds):
        return f"{text}; learns one hop"
    return f"{text}; a failure of learning"


def _solved(seeds: list[Row], depth: int) -> int:
    return sum(score > SOLVED for score in _scores(seeds, depth))


def _scores(seeds: list[Row], depth: int) -> list[float]:
    return [row["test"]["sets"][0]["by_step"][depth] for row in seeds if row["test"]]


def _memory(seeds: list[Row]) -> str:
    return seeds[0]["point"]["variant"].partition(" for ")[0]


@plotting.styled()
def draw(rows: list[Row], workdir: epath.Path) -> None:
    points, names, places = chosen(rows), [], []
    for question, group in itertools.groupby(points, lambda seeds: seeds[0]["point"]["question"]):
        names.append(TITLES[question])
        for seeds in group:
            places.append(len(names))
            names.append("{layout}, {variant}".format(**seeds[0]["point"]).rstrip(", "))
    figure, panels = plotting.new_figure(3, panel_size=(3.8, 1.5 + len(names) / 4))
    for depth, axes in enumerate(panels):
        marks = []
        for place, seeds in zip(places, points, strict=True):
            if scores := _scores(seeds, depth):
                axes.barh(place, mean := statistics.fmean(scores), color="C0", alpha=0.5)
                axes.plot(scores, [place] * len(scores), ".", color="0.15")
                marks.append((mean, place, seeds[0]))
        doubts = draw_doubts(axes, marks)
        axes.set(title=["One hop", "Two hops", "Three hops"][depth], xlabel="test accuracy")
        axes.set(xlim=(0, 1.06), ylim=(len(names), -1), yticks=[])
    panels[0].set_yticks(range(len(names)), names)
    for place, name in enumerate(panels[0].get_yticklabels()):
        name.set_weight("normal" if place in places else "bold")
    panels[-1].set_yticks(places, [verdict(seeds, points) for seeds in points])
    panels[-1].yaxis.tick_right()
    for axes in panels:
        axes.tick_params(axis="y", length=0)
        axes.grid(False, axis="y")
    figure.legend(doubts.values(), doubts, loc="outside lower center", ncols=2)
    plotting.save_figure(figure, workdir / "hierarchy.png")
