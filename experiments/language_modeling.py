"""Table 1, BASED and its rivals on the same tokens in the same order; and Table 6, ablations."""

import dataclasses
import functools
import itertools
import json
import math
from typing import Any, NamedTuple

from absl import flags
from etils import epath

from based_jax import ModelConfig, load_config, mixers
from based_jax.data import tokenizers
from based_jax.data.sources import open_source
from based_jax.evaluation.breakdown import pooled, tally
from based_jax.evaluation.harness.suites import Suite
from based_jax.evaluation.held_out import held_out_scores
from based_jax.evaluation.recall_slice import PAPER_THRESHOLD, RecallSlice
from based_jax.evaluation.text_model import TextModel
from based_jax.model.weights import Blueprint
from based_jax.programs import options
from based_jax.sweeps.rows import Row, chosen, spread
from based_jax.sweeps.runner import Point, Sweep
from based_jax.system import storage
from experiments import sweep_program
from experiments.fitting import nearest
from pallas_kernels.errors import UserError

# The paper's threshold is taken to be for its 10B training tokens.
PAPER_TOKENS = 10**10


class Scale(NamedTuple):
    """Changes to `based_360m`, two windows to compare, and how many of GPT-2's ids to keep."""

    changes: list[str]
    windows: tuple[int, int]
    vocab_size: int | None
    seeds: list[int]


_SMALL = [
    "model.dtype=float32",
    "model.mlp_width=null",
    "train.remat=none",
    "train.eval_every=null",
]
SCALES = {
    "smoke": Scale(
        [*_SMALL, "model.width=8", "model.depth=3", "model.vocab_size=264", "data.tokenizer=bytes"]
        + ["data.length=64", "train.steps=2", "train.batch_size=2", "train.eval_tokens=256"],
        (4, 8),
        None,
        [0],
    ),
    "laptop": Scale(
        [*_SMALL, "model.width=64", "model.depth=4", "data.length=256", "train.steps=500"]
        + ["train.batch_size=8", "train.eval_tokens=1_000_000", "train.log_every=50"]
        + ["optimizer.learning_rate=0.008", "optimizer.warmup_steps=25"],
        (16, 64),
        2048,
        [0, 1, 2],
    ),
    "paper": Scale([], (64, 128), None, [1111]),
}


def define_flags(values: flags.FlagValues) -> None:
    options.define_data(values, test=True)
    flags.DEFINE_multi_enum("table", ["1", "6"], ["1", "6"], "Which tables to make.", values)
    flags.DEFINE_multi_string("set", [], "Overrides for every run, such as mesh.fsdp=8.", values)
    text = "lm-eval tasks for the runs not yet finished; at `paper` scale, the paper's if unset."
    flags.DEFINE_list("tasks", None, text, values)


def plan(values: flags.FlagValues) -> Sweep:
    if not (values.data and values.eval_data and values.test_data):
        raise UserError("give --data, --eval_data and --test_data")
    scale, changes = SCALES[values.scale], []
    if scale.vocab_size:
        path = storage.resolve(values.workdir) / "tokenizer.json"
        storage.write_atomically(path, first_merges(scale.vocab_size))
        changes = [
            f"data.tokenizer={json.dumps(str(path))}",
            f"model.vocab_size={scale.vocab_size}",
        ]
    config = load_config("based_360m", [*scale.changes, *changes, *values.set])
    config = options.with_data(values, config)
    tables = {"1": rivals, "6": ablations}
    points = []
    for table in values.table:
        for name, model in tables[table](config.model, scale).items():
            labels, once = {"table": int(table), "model": name}, table == "6" and name != "BASED"
            points.append(Point(labels, dataclasses.replace(config, model=model), once))
    paper_tasks = ["paper_zero_shot", "paper_recall"] if values.scale == "paper" else []
    tasks = paper_tasks if values.tasks is None else values.tasks
    suite = Suite(tasks, {}) if tasks and not values.cost else None
    points = points[:4] if values.scale == "smoke" else points
    return Sweep(points, seeds=scale.seeds, score=functools.partial(score, config, suite))


def based(
    model: ModelConfig, window: int, *, feature_dim: int = 16, decay: bool = True
) -> ModelConfig:
    heads = min(16, max(1, model.width // 32))
    settings = {
        "taylor": mixers.TaylorConfig(heads, feature_dim, decay),
        "window": mixers.WindowConfig(heads, window=window),
    }
    return dataclasses.replace(model, mixers=settings)


def rivals(model: ModelConfig, scale: Scale) -> dict[str, ModelConfig]:
    ours = based(model, scale.windows[0])
    if not scale.changes:
        transformer, mamba = (
            load_config(f"{name}_360m").model for name in ("transformer", "mamba")
        )
        return {"BASED": ours, "Transformer++": transformer, "Mamba": mamba}
    full = {"attention": mixers.AttentionConfig(ours.mixers["window"].heads, rotary_fraction=0.5)}
    transformer = dataclasses.replace(ours, layers=("attention",), mixers=full)
    mamba = dataclasses.replace(ours, layers=("mamba",), mixers={}, mlp="none")
    return {
        "BASED": ours,
        "Transformer++": matched(transformer, ours, "mlp_width"),
        "Mamba": matched(matched(mamba, ours, "depth"), ours, "width"),
    }


def ablations(model: ModelConfig, scale: Scale) -> dict[str, ModelConfig]:
    """A removed layer's place goes to the kinds that remain, and the MLP evens the parameters."""
    window, wider = scale.windows
    ours = based(model, window)

    def without(base: ModelConfig, removed: set[str], instead: list[str]) -> ModelConfig:
        turns = itertools.cycle(instead)
        layers = tuple(next(turns) if name in removed else name for name in base.layer_names)
        return dataclasses.replace(base, layers=layers)

    variants = {
        "no window": without(ours, {"window"}, ["conv"]),
        "no convolution": without(ours, {"conv"}, ["window", "taylor"]),
        "neither": without(ours, {"window", "conv"}, ["taylor"]),
        "no decay": based(model, window, decay=False),
        **{f"d' = {dim}": based(model, window, feature_dim=dim) for dim in (8, 24, 32)},
        f"window {wider}": based(model, wider),
    }
    return {"BASED": ours} | {name: matched(v, ours, "mlp_width") for name, v in variants.items()}


def matched(model: ModelConfig, target: ModelConfig, field: str) -> ModelConfig:
    """`model`, with `field` set to come as near as it can to the target's parameter count."""

    def resized(size: Any) -> ModelConfig:
        return dataclasses.replace(model, **{field: size})

    goal, start = Blueprint(target).parameters, getattr(model, field) or 1
    return resized(nearest(lambda size: Blueprint(resized(size)).parameters, goal, start))


def first_merges(vocab_size: int) -> str:
    """GPT-2's tokenizer cut to its commonest pieces, since a small model's head would dwarf it."""
    fields = json.loads(tokenizers.open_tokenizer("gpt2").to_json())
    model, end = fields["model"], fields["added_tokens"][0]
    model["vocab"] = {
        word: index for word, index in model["vocab"].items() if index < vocab_size - 1
    }
    model["merges"] = model["merges"][: vocab_size - 1 - 256]
    model["vocab"][end["content"]] = end["id"] = vocab_size - 1
    return json.dumps(fields)


def score(
    config: Any, suite: Suite | None, model: Any, data: Any, split: Any, mesh: Any, settings: Any
) -> Row:
    if split == "validation":
        return held_out_scores(model, data, split, mesh, settings)
    training = open_source(
        config.data.train,
        data.tokenizer,
        text_field=config.data.text_field,
        format=config.data.format,
    )
    threshold = min(PAPER_THRESHOLD, math.ceil(PAPER_THRESHOLD * len(training) / PAPER_TOKENS))
    rows, size = data.held_out["test"].joined, settings.batch_size // settings.microbatches
    members = RecallSlice(rows, training, threshold)
    scores = pooled([tally(model, rows, data.tokenizer, mesh, size, members, False)])
    if suite is not None:
        scores |= suite.run(TextModel(model, data.tokenizer, mesh, config.data.length, size))[0]
    return scores


def draw(rows: list[Row], workdir: epath.Path) -> None:
    """Writes table1.md and table6.md. With several seeds, a cell is their mean and range."""
    for table, points in itertools.groupby(chosen(rows), lambda seeds: seeds[0]["point"]["table"]):
        lines = [_line(seeds) for seeds in points]
        columns = list(dict.fromkeys(name for line in lines for name in line))
        cells = [columns, ["---"] * len(columns)]
        cells += [[line.get(name, "diverged") for name in columns] for line in lines]
        text = "".join(f"| {' | '.join(line)} |\n" for line in cells)
        path = workdir / f"table{table}.md"
        if path.exists() and not path.read_bytes().startswith(f"| {columns[0]} |".encode()):
            raise UserError(f"{path} is not our table; move it, and run the command again")
        storage.write_atomically(path, text)


def _line(seeds: list[Row]) -> dict[str, str]:
    def figures(row: Row) -> dict[str, float]:
        test, names = (
            row["test"],
            {"Perplexity": "", "On the slice": "slice_", "On the rest": "other_"},
        )
        found = {name: test[f"{prefix}perplexity"] or math.nan for name, prefix in names.items()}
        found |= {t["task"]: 100 * t["contains"] for t in test.get("tasks", []) if "contains" in t}
        found |= {group["group"]: 100 * group["score"] for group in test.get("groups", [])}
        return found | {"Slice's share, %": 100 * test["slice_share"]}

    first = next((row for row in seeds if row["test"]), seeds[0])
    line = {"Model": first["point"]["model"], "Parameters": f"{first['parameters']:,}"}
    line["State bytes"] = f"{first['state_bytes']:,}"
    for name in figures(first) if first["test"] else ():
        mean, least, most = spread(seeds, lambda row: figures(row)[name])  # noqa: B023
        line[name] = f"{mean:.1f}" + (f" ({least:.1f} to {most:.1f})" if least < most else "")
    return line


if __name__ == "__main__":
    raise SystemExit(sweep_program.main("language_modeling", __doc__, plan, draw, define_flags))
