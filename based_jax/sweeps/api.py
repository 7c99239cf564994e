"""A whole sweep in one call: its grid of points, their budgets, its runs and its results."""

import dataclasses
import itertools
import json
import math
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from based_jax.config.loading import Paths, as_config, with_paths
from based_jax.config.schema import Config
from based_jax.plots import sweeps as plots
from based_jax.runs import rows, summary
from based_jax.sweeps import budgets
from based_jax.sweeps.runner import Point, Sweep, Together
from based_jax.system import hosts, runtime, storage, terminal
from based_jax.training.objectives import Objective
from pallas_kernels.errors import UserError

MAX_POINTS = 10_000
Source = Config | str | os.PathLike
Budgets = int | str | Sequence[int | str]


def sweep(
    configs: Source | Sequence[Source] | Mapping[str, Source],
    workdir: str | os.PathLike,
    *,
    vary: Mapping[str, Sequence[Any]] | None = None,
    overrides: Sequence[str] = (),
    rates: Sequence[float] = (),
    seeds: Sequence[int] = (0,),
    state_bytes: Budgets = (),
    state_key: str | Sequence[str] = (),
    parameters: Budgets = (),
    parameters_key: str | Sequence[str] = (),
    data: Paths = (),
    eval_data: Paths = (),
    test_data: Paths = (),
    format: str | None = None,
    index: int = 0,
    count: int = 1,
    together: Together = "auto",
    fair: bool = False,
    tokens: Budgets = (),
    flops: Budgets = (),
    longer: int | Sequence[int] = (),
    optimizer: Any = None,
    objective: Objective | None = None,
    tuning_seed: int | None = None,
) -> dict[str, Any]:
    """Runs or resumes a sweep, and returns what `based sweep` prints.

    Args:
        configs: a config, a preset's name or a YAML file; or several, in a list or by name.
        workdir: the sweep's folder.
        vary: values for some keys, as in `{"model.width": [32, 64]}`. Each combination is a point.
        overrides: changes to every config, such as `train.steps=100`.
        rates: learning rates to choose among, on validation data.
        seeds: the first tries every rate, and the others the best.
        state_bytes: budgets of state to size each model to; `"first"` is the first model's own.
        state_key: keys to turn for that, as in `mine.key_dim`, in the models that have them.
        parameters: budgets of parameters, likewise.
        parameters_key: keys to turn for those.
        data: the text to train on, unless the config has a task or names its own.
        eval_data: held-out text, which chooses the rate.
        test_data: text to report on.
        format: the text's format, where its files' names do not say.
        index: which of `count` machines this is.
        count: how many machines share the sweep.
        together: `yes` trains a task's rates and seeds as one `vmap`; `no`, one by one.
        fair: widens `rates` until each model's best is not at their edge, stops poor ones early,
            and trains the rest until they level off or reach `train.steps`.
        tokens: budgets of training tokens, each of which sets `train.steps`.
        flops: budgets of training FLOPs, likewise.
        longer: also scores each model on inputs this many times as long, as in `[2, 4]`.
        optimizer: as `train` takes it. To choose a rate, give a function such as `optax.lion`.
        objective: as `train` takes it.
        tuning_seed: tries every rate in place of the first of `seeds`, and is not reported.
    """
    if together not in ("auto", "yes", "no"):
        raise UserError(f"together must be 'auto', 'yes' or 'no', not {together!r}")
    runtime.keep_freed_memory()
    limits = {
        "state_bytes": (_budgets(state_bytes, "state_bytes"), listed(state_key)),
        "parameters": (_budgets(parameters, "parameters"), listed(parameters_key)),
    }
    named = _named(configs)
    grid = _grid(vary or {}, math.prod(max(1, len(sizes)) for sizes, _ in limits.values()))
    points = []
    for (name, source), changes in itertools.product(named, grid):
        config = as_config(source, [*listed(overrides), *map(_override, changes.items())])
        config = with_paths(config, format, train=data, eval=eval_data, test=test_data)
        labels = {"config": name} if len(named) > 1 or not changes else {}
        points.append(Point(labels | changes, config))
    own: Any = {"longer": listed(longer), "optimizer": optimizer, "objective": objective}
    plan = Sweep(points, listed(rates), listed(seeds), fair=fair, tuning_seed=tuning_seed, **own)
    with jax.set_mesh(None), jax.enable_x64(False):
        for what, (sizes, keys) in limits.items():
            points = budgets.sized(points, what, sizes, keys)
        for what, spent in ("tokens", tokens), ("flops", flops):
            points = budgets.limited(points, what, _budgets(spent, what))
        misses = budgets.misses(points)
        for miss in misses if hosts.is_first() else ():
            terminal.warn(f"{miss}.")
        folder = storage.resolve(workdir)
        plan = dataclasses.replace(plan, points=points)
        results, finished = plan.run(folder, index, count, together, [plots.SWEEP_PLOT])
    rows.publish(results, folder, plots.draw_sweep)
    result = {"points": summary.summary(results), "finished": finished, "workdir": str(folder)}
    return result | ({"missed_budgets": [{"why": miss} for miss in misses]} if misses else {})


def _named(configs: Any) -> list[tuple[str, Source]]:
    """A config in memory is named by its layers, and by its place if others have the same."""
    if isinstance(configs, Mapping):
        return [(str(name), source) for name, source in configs.items()]
    sources = listed(configs)
    names = ["+".join(s.model.layers) if isinstance(s, Config) else str(s) for s in sources]
    return [
        (f"{name} ({place})" if isinstance(s, Config) and names.count(name) > 1 else name, s)
        for place, (name, s) in enumerate(zip(names, sources, strict=True), 1)
    ]


def _grid(vary: Mapping[str, Any], budget_count: int) -> list[dict[str, Any]]:
    if not isinstance(vary, Mapping):
        raise UserError("vary maps keys to their values, as in {'model.width': [32, 64]}")
    choices = {key: listed(values) for key, values in vary.items()}
    for key, values in choices.items():
        if key in ("optimizer.learning_rate", "train.seed", "data.seed"):
            raise UserError(f"vary {key} with --rates or --seeds")
        if not values:
            raise UserError(f"{key} is varied over no values; give at least one")
    if (size := budget_count * math.prod(map(len, choices.values()))) > MAX_POINTS:
        raise UserError(f"{size:,} combinations are past the limit of {MAX_POINTS:,}; vary less")
    # As a row will hold them, so that a resumed sweep finds the same labels.
    choices = json.loads(json.dumps(choices, default=str))
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]


def _override(change: tuple[str, Any]) -> str:
    return f"{change[0]}={json.dumps(change[1])}"


def _budgets(given: Any, name: str) -> list[int | str]:
    def checked(budget: Any) -> int | str:
        if budget == budgets.FIRST:
            return budget
        if isinstance(budget, bool) or not (
            isinstance(budget, numbers.Real) and 1 <= float(budget) < math.inf
        ):
            raise UserError(f"{name} takes numbers of 1 or more, or `first`; not {budget!r}")
        return round(float(budget))

    return [checked(budget) for budget in listed(given)]


def listed(values: Any) -> list[Any]:
    """One value or several, as a list, with NumPy's numbers as Python's."""
    single = isinstance(values, str | os.PathLike | Mapping) or not isinstance(values, Iterable)
    found = [] if values is None else [values] if single else list(values)
    return [value.item() if isinstance(value, np.generic) else value for value in found]
