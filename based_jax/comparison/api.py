"""A whole comparison in one call."""

import contextlib
import os
import pathlib
import re
import shlex
import sys
from collections.abc import Sequence
from typing import Any

import jax
from etils import epath
from tqdm import tqdm

from based_jax.comparison import contenders, facts, page, suite, tables, verdicts
from based_jax.comparison.contenders import BASELINES, Contender, Part
from based_jax.comparison.jobs import FACTORS, Job
from based_jax.comparison.workers import results as from_jobs
from based_jax.config.loading import Paths, as_config, as_paths, to_fields, with_paths
from based_jax.config.schema import Config
from based_jax.data.training_data import open_data
from based_jax.model.weights import Blueprint
from based_jax.runs import probes
from based_jax.runs.identity import probes_agree
from based_jax.runs.rows import ROWS, Row, RowFolder, as_lines, name_of, read_rows
from based_jax.runs.workdir import Workdir
from based_jax.sweeps.api import listed
from based_jax.sweeps.runner import Point, Sweep
from based_jax.system import preemption, runtime, storage, terminal
from pallas_kernels.core.verdicts import cache_folder, source_digest
from pallas_kernels.errors import UserError

FORMAT, FORMAT_VERSION = "based-jax comparison", 1
SEEDS, RATES, FRAME = (0, 1, 2), (0.0025, 0.005, 0.01), "compare"
# The task on which each model is also trained at other sizes of state.
STATE_TASK = "mqar"


def compare(
    mixer: Any = None,
    workdir: str | os.PathLike | None = None,
    *,
    block: Any = None,
    against: Sequence[Any] = BASELINES,
    tasks: Sequence[str] = suite.DEFAULT,
    seeds: Sequence[int] = SEEDS,
    baseline_seeds: Sequence[int] | None = None,
    rates: Sequence[float] = RATES,
    first_look: bool = False,
    config: Config | str | os.PathLike = FRAME,
    overrides: Sequence[str] = (),
    data: Paths = (),
    eval_data: Paths = (),
    test_data: Paths = (),
    baselines: Paths = (),
    skip: Sequence[str] = (),
    workers: int | None = None,
) -> dict[str, Any]:
    """Runs or resumes a comparison, writes its page, and returns what `based compare` prints.

    Args:
        mixer: the layer to judge: a kind, `kind {key: value}`, a class or a config.
        workdir: the comparison's folder, which several layers may share.
        block: a block to judge, given likewise. Its mixer is `attention`, unless you give one.
        against: `based`, and any mixers.
        tasks: the tasks' names, `all`, or `module:Class`.
        seeds: the first chooses each learning rate.
        baseline_seeds: those of the other models, if they differ.
        rates: where the search for each learning rate starts.
        first_look: trains the layer briefly, at one rate and one seed, which decides nothing.
        config: the model that sets the frame and the budgets, and the recipe.
        overrides: changes to that, and to every task's run.
        data: the text to train on; Python's standard library if unset.
        eval_data: held-out text, which chooses the rate.
        test_data: text to report on.
        baselines: files of rows from other comparisons, to use where a run is the same.
        skip: contracts that the layer breaks on purpose.
        workers: how many processes train at once; one for each GPU or core if unset, or 0 for none.
    """
    if workdir is None or (mixer is None and block is None):
        raise UserError("a comparison needs a mixer or a block, and a workdir")
    runtime.keep_freed_memory()
    overrides, seeds, rates = listed(overrides), listed(seeds), listed(rates)
    their_seeds = seeds if baseline_seeds is None else listed(baseline_seeds)
    own = Part.of("mixer", "attention" if mixer is None else mixer)
    around = None if block is None else Part.of("block", block)
    abilities = suite.named(listed(tasks))
    frame = as_config(config, [change for change in overrides if change.startswith("model.")])
    frame = with_paths(frame, train=data, eval=eval_data, test=test_data)
    if frame.task is not None:
        raise UserError("the config gives the model and the text; choose the tasks with --tasks")
    for some in seeds, their_seeds:
        Sweep([Point({}, frame)], rates, some, fair=True)  # It refuses bad seeds and rates.
    for path in as_paths(baselines):
        read_rows(storage.resolve(path))

    folder = storage.resolve(workdir)
    with jax.set_mesh(None), jax.enable_x64(False), preemption.listening():
        mine = contenders.contender(own, around, frame)
        field = _named_apart([mine, *(contenders.baseline(one, frame) for one in listed(against))])
        stem = _page_stem(mine.name, f"{own} {around}")
        names = f"{stem}.html", f"{stem}.json", f"{stem}.{ROWS}"
        Workdir(folder).check_free(*names, *map(_stem, abilities))

        jobs, places = [], []
        for task, ability in abilities.items():
            borrowed = [*as_paths(baselines)]
            if (kept := _kept_baselines(task)).is_dir():
                borrowed.insert(0, str(kept))
            for index, one in enumerate(field):
                states = one.other_states if task == STATE_TASK else ()
                first = suite.config_for(task, ability, one.config, overrides)
                others = [suite.config_for(task, ability, state, overrides) for state in states]
                place, own_seeds = str(folder / _stem(task)), their_seeds if index else seeds
                job = Job(one.name, place, first, others, rates, own_seeds, borrowed)
                jobs.append(job.first_look() if first_look and not index else job)
                places.append((task, index))
        configs = {task: job.config for (task, _), job in zip(places, jobs, strict=True)}
        described = [_described(task, abilities[task].title, c) for task, c in configs.items()]
        if mine.note:
            print(f"{terminal.printable(mine.name)}: {mine.note}", file=sys.stderr)
        known = _facts(field, listed(skip), folder / names[1])
        Workdir(folder).claim(*map(_stem, abilities))
        _write(folder, names[1], known)
        found = _trained(jobs, places, workers)
    if len(found) < len(jobs):
        preemption.note_stop()
        return {"finished": False, "workdir": str(folder)}

    for entry in described:
        entry["scores"] = [verdicts.scores(found[entry["name"], i]) for i in range(len(field))]
        mine_there, *theirs = entry["scores"]
        entry["verdicts"] = {
            str(factor): [verdicts.verdict(mine_there, other, factor) for other in theirs]
            for factor in (1, FACTORS[-1])
        }
    options = {
        "mixer": None if mixer is None else own,
        "block": around,
        "against": [
            one if isinstance(one, str) else Part.of("mixer", one) for one in listed(against)
        ],
        "tasks": ",".join(abilities),
        "seeds": ",".join(map(str, seeds)),
        "baseline_seeds": baseline_seeds and ",".join(map(str, their_seeds)),
        "rates": ",".join(map(str, rates)),
        "first_look": first_look,
        "config": "YOUR_CONFIG.yaml" if isinstance(config, Config) else config,
        "set": overrides,
        "data": as_paths(data),
        "eval_data": as_paths(eval_data),
        "test_data": as_paths(test_data),
        "skip": ",".join(listed(skip)),
        "workdir": workdir,
    }
    asked = {"command": _command(options), "first_look": first_look}
    results = storage.finite(known | asked | {"tasks": described})
    _write(folder, names[1], results)
    Workdir(folder).write(names[2], as_lines(row for place in places for row in found[place]))
    Workdir(folder).write(names[0], page.html(results).encode())
    return _printed(results) | {"finished": True, "page": str(folder / names[0])}


def _named_apart(field: list[Contender]) -> list[Contender]:
    mine, *others = field
    if len({one.name for one in others}) < len(others):
        raise UserError("two of the models to compare against are the same; drop one")
    if any(one.name == mine.name for one in others):
        mine = mine._replace(name=f"{mine.name} (yours)")
    return [mine, *others]


def _stem(name: str) -> str:
    """A name for a file."""
    words = re.sub(r"[\W_]+", "-", name.lower()).strip("-")
    return words if 0 < len(words.encode()) <= 80 else f"{words[:20]}-{name_of({'name': name})}"


def _page_stem(name: str, layer: str) -> str:
    """A stem drops modules and signs, so a layer that has any is told apart by a digest."""
    if re.fullmatch(r"[\w ]+", layer):
        return _stem(name)
    return f"{_stem(name)}-{name_of({'layer': layer})[:6]}"


def _kept_baselines(task: str) -> epath.Path:
    """Rows that any comparison on this machine may use, until the library's code changes."""
    library = source_digest(pathlib.Path(__file__).parents[1])
    return storage.resolve(cache_folder()) / "baselines" / library / _stem(task)


def _described(name: str, title: str, config: Config) -> dict[str, Any]:
    """Raises now for whatever would keep the task from being trained or stretched."""
    if "validation" not in open_data(config).checksums:
        raise UserError("a comparison scores held-out text; give --eval_data")
    found = {"name": name, "title": title, "lengths": [f * config.length for f in (1, *FACTORS)]}
    if config.task is None:
        return found | {"shortcut": None}
    lengths = [config.length, *(config.task.stretched(factor).length for factor in FACTORS)]
    shortcuts = [config.task.stretched(factor).best_shortcut(500) for factor in (1, *FACTORS)]
    return found | {"lengths": lengths, "shortcut": shortcuts}


def _facts(field: list[Contender], skip: list[str], path: epath.Path) -> dict[str, Any]:
    """Those of an earlier command stand, if it had the same models."""
    models = [one.config.model for one in field]
    device = jax.devices()[0].device_kind
    subject = name_of({"models": [*map(to_fields, models)], "skip": skip, "device": device})
    code = {
        name: {"values": x["values"], "setting": x["setting"]}
        for name, x in probes.of_trained_layers(models[0]).items()
    }
    if path.exists():
        earlier = storage.read_manifest(path, FORMAT, FORMAT_VERSION)
        if earlier["subject"] == subject and all(
            probes_agree(earlier["code"][n], code[n]) for n in code
        ):
            return {
                key: earlier[key] for key in ("subject", "code", "device", "contracts", "models")
            }
    print("Checking the contracts, and timing the models.", file=sys.stderr)
    contracts, described = facts.contracts(models[0], skip), []
    for one, speed in zip(field, facts.speeds(models), strict=True):
        blueprint = Blueprint(one.config.model)
        sizes = {"parameters": blueprint.parameters, "state_length": one.config.length}
        sizes["state_bytes"] = sum(blueprint.state_bytes(one.config.length))
        described.append({"name": one.name, **sizes, **speed, "note": one.note})
    return {
        "subject": subject,
        "code": code,
        "device": device,
        "contracts": contracts,
        "models": described,
    }


def _trained(
    jobs: list[Job], places: list[tuple[str, int]], count: int | None
) -> dict[tuple[str, int], list[Row]]:
    found = {}
    with tqdm(desc="models on tasks", total=len(jobs), smoothing=0) as bar:
        for index, rows in from_jobs(jobs, count):
            if rows is None:
                break
            task, place = places[index]
            found[task, place] = rows
            if place:
                with contextlib.suppress(OSError):  # The cache only saves time.
                    RowFolder(_kept_baselines(task)).adopt(rows)
            bar.update()
    return found


def _write(folder: epath.Path, name: str, results: dict[str, Any]) -> None:
    Workdir(folder).write(name, storage.manifest_text(FORMAT, FORMAT_VERSION, results).encode())


def _command(options: dict[str, Any]) -> str:
    """The flags that differ from their defaults."""
    usual = {"against": list(BASELINES), "tasks": ",".join(suite.DEFAULT), "config": FRAME}
    usual |= {"seeds": ",".join(map(str, SEEDS)), "rates": ",".join(map(str, RATES))}
    words = ["based", "compare"]
    for flag, value in options.items():
        if value and value != usual.get(flag):
            values = value if type(value) in (list, tuple) else [value]
            words += [
                f"--{flag}" if x is True else f"--{flag}={shlex.quote(str(x))}" for x in values
            ]
    return " ".join(words)


def _printed(results: dict[str, Any]) -> dict[str, Any]:
    names, lines = [model["name"] for model in results["models"][1:]], []
    for task in results["tasks"]:
        for factor, found in task["verdicts"].items():
            line = {"task": task["name"], "length": f"{factor}×"}
            line["score"] = tables.mean(task["scores"][0]["by_factor"][factor])
            lines.append(
                line | {f"against {n}": word for n, (word, _) in zip(names, found, strict=True)}
            )
    faults = [
        {"contract": name, "case": case} for name, case in results["contracts"]["faults"].items()
    ]
    return {"layer": results["models"][0]["name"], "verdicts": lines} | (
        {"faults": faults} if faults else {}
    )
