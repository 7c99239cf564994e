"""Three hops, by the number of full layers and the bits that recurrent ones may carry.

A layout is spelt with F for a full layer and R for a `RoundedMemory`.
"""

import dataclasses
from typing import NamedTuple

from etils import epath

from based_jax import plots, sweeps
from based_jax.sweeps import Point, Result, Sweep
from based_jax.tasks import Hops
from based_jax.theory import table_bits
from experiments.fitting import fitted
from experiments.program import Row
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
    "laptop": Scale(4, _FAIR, [4e-3, 8e-3], [1, 2, 3, 4], True),
    "paper": Scale(16, [*_WIDE, *_LONG], [1e-3, 2e-3], [1, 2, 3, 4], True),
}
KINDS = {"F": "attention", "R": "memory"}
SMALL = RoundedMemoryConfig(key_dim=1, value_dim=1, bits=2)
LARGE = RoundedMemoryConfig(key_dim=12, value_dim=4, bits=8)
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
CONTROL_SIZE = 2
SOLVED = 0.95


def plan(scale_name: str) -> Sweep:
    scale = SCALES[scale_name]

    def point(question: str, layout: str, memory: RoundedMemoryConfig) -> Point:
        task = Hops(size=CONTROL_SIZE if question == "control" else scale.size)
        memory = dataclasses.replace(memory, period=task.entries)
        config = fitted("hops", scale.changes, task, [KINDS[c] for c in layout], memory=memory)
        bits = layout.count("R") * memory.state_bits
        variant = f"{bits:,} bits for {table_bits(task):.0f}" if bits else ""
        labels = {"question": question, "layout": layout, "steps": task.steps, "variant": variant}
        return Point(labels, config)

    points = [point(question, *one) for question, asked in QUESTIONS.items() for one in asked]
    points = points[2:4] if scale_name == "smoke" else points
    return Sweep(
        points, scale.rates, scale.seeds, fair=scale.fair, tuning_seed=0 if scale.fair else None
    )


def verdict(result: Result, results: list[Result]) -> str:
    """A failure says something of a layout only if it learns an easier task."""

    def solved(one: Result, hop: int = -1) -> int:
        return sum(score > SOLVED for score in one.scores(f"test_sets.0.by_step.{hop}"))

    def mostly_solved(one: Result, hop: int = -1) -> bool:
        return 2 * solved(one, hop) > len(one.rows)

    def model(one: Result) -> tuple[str, str]:
        return one.labels["layout"], one.labels["variant"].partition(" for ")[0]

    text = f"{solved(result)} of {len(result.rows)} seeds solve it"
    if mostly_solved(result):
        return text
    if any(model(control) == model(result) and mostly_solved(control) for control in results):
        return f"{text}; learns smaller tables"
    if mostly_solved(result, hop=0):
        return f"{text}; learns one hop"
    return f"{text}; a failure of learning"


def draw(rows: list[Row], path: epath.Path) -> None:
    results = sweeps.results(rows)
    bars: dict[str, Result | None] = {}
    for result in results:
        bars[TITLES[result.labels["question"]]] = None
        bars["{layout}, {variant}".format(**result.labels).rstrip(", ")] = result
    with plots.panels(path, 3, size=(3.8, 1.5 + len(bars) / 4)) as panels:
        for hop, title in enumerate(["One hop", "Two hops", "Three hops"]):
            plots.draw_bars(panels[hop], bars, f"test_sets.0.by_step.{hop}")
            panels[hop].set(title=title, xlabel="test accuracy", xlim=(0, 1.06))
        panels[1].set_yticks([])
        panels[2].set_yticklabels([verdict(bar, results) if bar else "" for bar in bars.values()])
        panels[2].yaxis.tick_right()
