"""Runs a sweep: each point at every rate on the first seed, then at the best on the others."""

import contextlib
import dataclasses
import itertools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
from etils import epath

from based_jax.config.schema import Config
from based_jax.data.training_data import open_data
from based_jax.evaluation.held_out import held_out_scores
from based_jax.runs.identity import Contents, Work
from based_jax.runs.restoring import Diverged
from based_jax.runs.rows import ROWS, Row
from based_jax.runs.summary import best_rate, marked
from based_jax.runs.workdir import Workdir
from based_jax.sweeps import fairness, longer
from based_jax.sweeps.ledger import Ledger
from based_jax.system import hosts, preemption, terminal
from based_jax.system.compiling import forget_models
from based_jax.system.mesh import make_mesh
from based_jax.system.preemption import Preempted
from based_jax.training import loop, own_code, stopping
from based_jax.training.metrics import Arithmetic
from based_jax.training.objectives import Objective
from based_jax.training.optimizers import has_own_rate
from based_jax.training.progress import Job, Progress
from based_jax.training.step import Trainer, with_trial
from based_jax.training.together import stacked_step
from based_jax.weights.loading import load
from pallas_kernels.errors import UserError

Together = Literal["auto", "yes", "no"]
Scorer = Callable[..., dict[str, Any]]
"""Called as `held_out_scores` is."""
_ENDED = {"cap": "capped", "levelled": "levelled off", "behind": "stopped", "solved": "solved"}


class Point(NamedTuple):
    """A config, and the labels that tell it from the others. If `once`, it gets one seed only.

    `budgets` says how it was sized, if it was. With `fixed_steps`, its steps are a budget, which
    a fair sweep neither cuts short nor calls a cap. `tuned_on` is a cheaper config, such as a
    shorter run, on which the sweep's `tuning_seed` chooses this point's rate.
    """

    labels: dict[str, Any]
    config: Config
    once: bool = False
    budgets: dict[str, Any] | None = None
    fixed_steps: bool = False
    tuned_on: Config | None = None

    def changed(self, change: Callable[[Config], Config]) -> "Point":
        tuned_on = self.tuned_on and change(self.tuned_on)
        return self._replace(config=change(self.config), tuned_on=tuned_on)


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Points to compare.

    Attributes:
        points: each is a config with its labels.
        rates: the learning rates to choose among; each point's own if empty.
        seeds: each sets both `train.seed` and `data.seed`.
        score: measures a finished model.
        fair: widens the rates until the best is not at their edge, stops those that fall behind,
            and trains the rest until they level off.
        longer: factors by which to lengthen the held-out inputs, for more scores at the best rate.
        optimizer: as `train` takes it. To choose a rate, give a function of the rate.
        objective: as `train` takes it.
        borrowed: rows of other sweeps, which stand in for any run that is the same.
        tuning_seed: chooses the rates, and is not reported. If unset, the first of `seeds` chooses.
    """

    points: Sequence[Point]
    rates: Sequence[float] = ()
    seeds: Sequence[int] = (0,)
    score: Scorer = held_out_scores
    fair: bool = False
    longer: Sequence[int] = ()
    optimizer: Any = None
    objective: Objective | None = None
    borrowed: Sequence[Row] = ()
    tuning_seed: int | None = None

    def __post_init__(self) -> None:
        names = [repr(point.labels) for point in self.points]
        for name, values in ("seeds", self._seeds), ("rates", self.rates), ("points", names):
            if len(set(values)) < len(values):
                raise UserError(f"two of the sweep's {name} are the same; drop one")
        if not self.seeds or not self.points:
            raise UserError("a sweep needs at least one config and one seed")
        if self.tuning_seed is None and any(point.tuned_on for point in self.points):
            raise UserError("a point with `tuned_on` needs the sweep to have a `tuning_seed`")
        if has_own_rate(self.optimizer) and (self.rates or self.fair):
            raise UserError(
                "that optimizer has its rate inside, so none can be chosen; give a function of the "
                "rate, such as optax.adam"
            )
        if self.fair and not all(rate > 0 for point in self.points for rate in self._rates(point)):
            raise UserError("a fair sweep widens its rates by their ratios; give positive ones")

    def run(
        self,
        workdir: epath.Path,
        index: int = 0,
        count: int = 1,
        together: Together = "auto",
        outputs: Sequence[str] = (),
    ) -> tuple[list[Row], bool]:
        """Does what is left of share `index` of `count`.

        `together` trains a point's rates, and then its seeds, as one `vmap`. `outputs` are the
        files that the caller will write in `workdir`, which must not be anyone else's.
        Returns the rows of all shares so far, and whether the whole sweep is finished.
        """
        if not 0 <= index < count:
            raise UserError(f"the index must be below the count ({count}), not {index}")
        points = self.points
        if self.fair:
            points = [p if p.fixed_steps else p.changed(fairness.with_stopping) for p in points]
        has_own_code = self.optimizer is not None or self.objective is not None
        probe = self._own_code if has_own_code else None
        ledger = Ledger(workdir, [point.config for point in points], self.borrowed, probe)
        points = [point.changed(ledger.settled) for point in points]
        for point in points:
            longer.check(point.config, self.longer, ledger.open_data)
        # Other machines' points too, since their rows will be compared with ours.
        missing = [self._missing(point, ledger) for point in points]
        mine = list(itertools.compress(points[index::count], missing[index::count]))
        # Built first, so that a mistake in the last point does not show hours in.
        trainers = [self._trainers(point, ledger, together) for point in mine]
        hosts.on_first(lambda: Workdir(workdir).check_free(ROWS, *outputs))
        hosts.on_first(lambda: Workdir(workdir).claim("rows", "runs"))
        with preemption.listening(), contextlib.suppress(Preempted):
            for point in mine:
                searching, repeating = trainers.pop(0)  # Their executables go with them.
                while configs := self._missing(point, ledger):
                    trainer = searching if configs[0].train.seed == self._seeds[0] else repeating
                    for config, row in self._train(trainer, point, configs, ledger, together):
                        ledger.add(config, row := self._stamped(point, row))
                        _announce(row)
                self._score_longer(point, ledger)
                forget_models()
            for point in points[index::count]:  # Those that an earlier command finished.
                self._score_longer(point, ledger)
        ledger.read()
        rows = [self._stamped(p, row) for p in points for _, row in self._plan(p, ledger) if row]
        left = (self._missing(point, ledger) or self._unscored(point, ledger) for point in points)
        return marked(rows), not any(left)

    @property
    def _seeds(self) -> list[int]:
        """The first chooses the rates."""
        return [*self.seeds] if self.tuning_seed is None else [self.tuning_seed, *self.seeds]

    def _stamped(self, point: Point, row: Row) -> Row:
        """`row` as this point's, since another point or sweep may have made it."""
        stamps = {"budgets": point.budgets, "tuning": row["seed"] == self.tuning_seed}
        own = {"point": point.labels} | {key: value for key, value in stamps.items() if value}
        return own | {key: row[key] for key in row if key not in ("point", *stamps)}

    def _own_code(self, config: Config) -> Contents:
        trainer = Trainer(config, make_mesh(config.mesh), self.optimizer, self.objective)
        return own_code.contents(trainer, open_data(config), trainer.live_objective())

    def _unscored(self, point: Point, ledger: Ledger) -> list[tuple[Config, Row]]:
        """The runs at the best rate that lack a longer score, and still have their weights."""
        plan = self._plan(point, ledger) if self.longer else []
        if not plan or not all(row for _, row in plan):
            return []
        runs = [(config, row) for config, row in plan if row]
        rate, wanted = best_rate([row for _, row in runs]), set(map(str, self.longer))
        lacking = [
            (config, row)
            for config, row in runs
            if row["learning_rate"] == rate and row["status"] == "finished"
            if row["seed"] != self.tuning_seed and wanted - set(row.get("longer", ()))
        ]
        return [run for run in lacking if hosts.from_first(ledger.run_folder(run[0]).steps)]

    def _score_longer(self, point: Point, ledger: Ledger) -> None:
        for config, row in self._unscored(point, ledger):
            mesh, scores = make_mesh(config.mesh), dict(row.get("longer", {}))
            model = load(ledger.run_folder(config).path, mesh=mesh)
            model.origin = None  # Or each seed's would be compiled anew.
            for factor in (factor for factor in self.longer if str(factor) not in scores):
                there, data = longer.stretched(config, factor, ledger.open_data)
                found = self.score(
                    model, data, "test" if row["test"] else "validation", mesh, there.train
                )
                scores[str(factor)] = {"length": data.longest_test} | found
            ledger.add(config, row | {"longer": scores})

    def _rates(self, point: Point) -> Sequence[float]:
        return self.rates or [point.config.optimizer.learning_rate]

    def _search_run(self, point: Point, rate: float) -> Config:
        return with_trial(point.tuned_on or point.config, rate, self._seeds[0])

    def _search(self, point: Point, ledger: Ledger) -> dict[float, Row | None]:
        """The first seed's rates, each with its row if it has one."""

        def stored(rate: float) -> Row | None:
            return ledger.row(self._search_run(point, rate))

        if self.fair:
            return fairness.search(self._rates(point), stored)
        return {rate: _whole(stored(rate)) for rate in self._rates(point)}

    def _plan(self, point: Point, ledger: Ledger) -> list[tuple[Config, Row | None]]:
        """The point's runs, as far as the finished ones determine them, and their rows."""
        search = self._search(point, ledger)
        runs = [(self._search_run(point, rate), row) for rate, row in search.items()]
        if not all(search.values()):
            return runs
        rate = best_rate(list(filter(None, search.values())))
        seeds = self.seeds[:1] if point.once else self.seeds
        repeats = [with_trial(point.config, rate, s) for s in seeds if s != self._seeds[0]]
        return runs + [(config, _whole(ledger.row(config))) for config in repeats]

    def _missing(self, point: Point, ledger: Ledger) -> list[Config]:
        return [config for config, row in self._plan(point, ledger) if row is None]

    def _trainers(self, point: Point, ledger: Ledger, together: Together) -> list[Trainer]:
        """For the search, and for the other seeds."""
        own = self._checked(point.config, ledger, together)
        return [self._checked(point.tuned_on, ledger, together) if point.tuned_on else own, own]

    def _checked(self, config: Config, ledger: Ledger, together: Together) -> Trainer:
        mesh = make_mesh(config.mesh)
        data = ledger.open_data(config)
        if "validation" not in data.checksums:
            raise UserError("a sweep compares runs on held-out text; give --eval_data")
        if together == "yes" and not _can_batch(config, mesh.size):
            raise UserError("only runs on a task and one device, with no teacher, train together")
        stopping.check(config, data)
        ledger.contents(config, data)
        trainer = Trainer(config, mesh, self.optimizer, self.objective)
        if (warning := trainer.warning(data)) and hosts.is_first():
            terminal.warn(warning)
        return trainer

    def _train(
        self,
        trainer: Trainer,
        point: Point,
        configs: list[Config],
        ledger: Ledger,
        wanted: Together,
    ) -> Iterator[tuple[Config, Row]]:
        # One run keeps a CPU busy, so there it gains little.
        wins = jax.default_backend() != "cpu" and _can_batch(configs[0], trainer.mesh.size)
        together = len(configs) > 1 and {"auto": wins, "yes": True, "no": False}[wanted]
        for group in [configs] if together else [[config] for config in configs]:
            hosts.give_way()
            start = time.perf_counter()
            leader = (self.fair and fairness.leader(self._search(point, ledger).values())) or {}
            curve = leader.get("curve", ())
            if group[0].train.seed != self._seeds[0]:
                curve = stopping.as_example(curve)
            jobs = [_job(trainer, config, ledger, curve) for config in group]
            runs = loop.run(jobs, stacked_step(trainer, len(jobs)) if together else None)
            seconds = (time.perf_counter() - start) / len(group)
            for progress in runs:
                row = self._row(progress) | {"seconds": seconds}
                if row.get("ended") == "behind":
                    row["behind"] = leader["learning_rate"]
                yield progress.config, row

    def _row(self, progress: Progress) -> Row:
        """Raises if the run was stopped, or failed in any way but by diverging."""
        trainer, data, folder, *_ = progress.job
        config = trainer.config
        row: Row = {
            "learning_rate": config.optimizer.learning_rate,
            "seed": config.train.seed,
            "status": "finished",
            "steps": progress.step,
            "validation": None,
            "test": None,
        }
        if isinstance(progress.failure, Diverged):
            row |= {"status": "diverged", "steps": progress.failure.step}
        else:
            if not loop.outcome(progress).metrics["finished"]:
                raise Preempted
            model = progress.scored_model()
            for split in "validation", "test":
                row[split] = self.score(model, data, split, trainer.mesh, config.train)
            if config.train.stop_gain is not None:
                row |= {"ended": progress.ending.why, "curve": progress.curve}
        if warning := trainer.warning(data):
            row["warning"] = warning
        arithmetic = Arithmetic(trainer.blueprint, data, config.train.batch_size)
        _, flops = arithmetic.through(row["steps"])
        return row | {
            "flops": flops,
            "layers": list(config.model.layer_names),
            "parameters": trainer.blueprint.parameters,
            "state_bytes": sum(trainer.blueprint.state_bytes(data.longest_test)),
            "state_length": data.longest_test,
            "run": folder.path.name,
            **Work(config, progress.job.contents).record(),
        }


def _can_batch(config: Config, devices: int) -> bool:
    return config.task is not None and devices == 1 and config.distill is None


def _job(trainer: Trainer, config: Config, ledger: Ledger, leader: stopping.Curve) -> Job:
    """An ordinary run in a folder of its own, so it resumes from its checkpoints too."""
    data = ledger.open_data(config)
    contents = ledger.contents(config, data)
    folder = ledger.run_folder(config)
    return Job(trainer.serving(config), data, folder, leader=leader, contents=contents)


def _whole(row: Row | None) -> Row | None:
    """A run that a search cut short is no result outside it."""
    return None if row and "behind" in row else row


def _announce(row: Row) -> None:
    scores = row["validation"] or {}
    told = [f"{key} {scores[key]:.3f}" for key in ("accuracy", "loss") if key in scores]
    told += [f"{_ENDED[row['ended']]} at step {row['steps']}"] if "ended" in row else []
    trial = f"rate {row['learning_rate']:g}, seed {row['seed']}"
    if hosts.is_first():
        print(*row["point"].values(), f"{trial}: {', '.join(told) or 'diverged'}", file=sys.stderr)
