"""One model on one task: its search for a learning rate, its seeds, and its longer tests."""

import dataclasses
import statistics
from typing import Any, NamedTuple

from based_jax.config.loading import from_fields, to_fields
from based_jax.config.schema import Config
from based_jax.runs.rows import Row, RowFolder, read_rows
from based_jax.runs.summary import best_rate
from based_jax.sweeps.runner import Point, Sweep
from based_jax.system import storage

FACTORS = 2, 4
FIRST_LOOK_STEPS = 2500


class Job(NamedTuple):
    """It can be written as JSON, for another process to do.

    Attributes:
        other_states: each is trained once, at the rate that `config` chose.
        borrowed: files or folders of rows that other comparisons made.
        fair: widens the rates until the best is not at their edge.
    """

    name: str
    folder: str
    config: Config
    other_states: list[Config]
    rates: list[float]
    seeds: list[int]
    borrowed: list[str]
    fair: bool = True

    def first_look(self) -> "Job":
        """One short run, at the middle rate."""
        train = self.config.train
        steps = min(train.steps, FIRST_LOOK_STEPS) if self.config.task else train.steps
        config = dataclasses.replace(self.config, train=dataclasses.replace(train, steps=steps))
        once: Any = {"rates": [statistics.median_low(self.rates)], "seeds": self.seeds[:1]}
        return self._replace(config=config, other_states=[], fair=False, **once)

    def fields(self) -> dict[str, Any]:
        configs = {
            "config": to_fields(self.config),
            "other_states": [*map(to_fields, self.other_states)],
        }
        return self._asdict() | configs

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Job":
        others = [from_fields(Config, other) for other in fields["other_states"]]
        configs: Any = {"config": from_fields(Config, fields["config"]), "other_states": others}
        return cls(**fields | configs)

    def run(self) -> list[Row] | None:
        """Its rows, or None if it was stopped."""
        point = Point({"model": self.name}, self.config, fixed_steps=self.config.task is None)
        borrowed = [row for path in self.borrowed for row in _rows_at(path)]
        sweep = Sweep(
            [point], self.rates, self.seeds, fair=self.fair, longer=FACTORS, borrowed=borrowed
        )
        rows, finished = sweep.run(storage.resolve(self.folder))
        if finished and self.other_states:
            # With no rival to show what is possible, one that is merely late would look level.
            patience = max(row["steps"] for row in rows if row["learning_rate"] == best_rate(rows))
            points = [
                Point(point.labels | {"state": index}, _waiting(config, patience))
                for index, config in enumerate(self.other_states)
            ]
            once = Sweep(points, [best_rate(rows)], self.seeds[:1], borrowed=borrowed)
            more, finished = once.run(storage.resolve(self.folder))
            rows += more
        return rows if finished else None


def _waiting(config: Config, steps: int) -> Config:
    least = max(config.train.min_steps, min(steps, config.train.steps // 2))
    return dataclasses.replace(config, train=dataclasses.replace(config.train, min_steps=least))


def _rows_at(place: str) -> list[Row]:
    path = storage.resolve(place)
    return RowFolder(path).rows() if path.is_dir() else read_rows(path)
