"""Table 1, BASED and its rivals on the same tokens in the same order; and Table 6, ablations."""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from absl import flags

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
from based_jax.sweeps.rows import Row
from based_jax.sweeps.runner import Point, Sweep
from based_jax.system import storage
from experiments import program, sweep_program
from experiments.fitting import nearest
from experiments.language_tables import draw
from pallas_kernels.errors import UserError

# The paper's threshold is taken to be for its 10B training tokens.
PAPER_TOKENS = 10**10
SPACE = "Ġ"  # As GPT-2 spells it.


class Scale(NamedTuple):
    """Changes to `based_360m`, two windows to compare, and how many of GPT-2's ids to keep.

    `indents` are the runs of spaces that get ids too. `threshold` is the recall slice's.
    """

    changes: list[str]
    windows: tuple[int, int]
    vocab_size: int | None
    seeds: list[int]
    rates: Sequence[float] = ()
    indents: Sequence[int] = ()
    threshold: int | None = None
    qk_norm: bool = False
    full_heads: int | None = None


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
    "brief": Scale(
        [*_SMALL, "model.width=64", "model.depth=4", "data.length=256", "train.steps=500"]
        + ["train.batch_size=8", "train.eval_tokens=1_000_000", "train.log_every=50"]
        + ["optimizer.learning_rate=0.008", "optimizer.warmup_steps=25"],
        (16, 64),
        2048,
        [0, 1, 2],
    ),
    "laptop": Scale(
        [*_SMALL, "model.width=64", "model.depth=3", "data.length=128", "train.steps=3000"]
        + ["train.batch_size=8", "train.eval_tokens=500_000", "train.log_every=100"]
        + ["model.mlp_width=128", "model.init_scale=2", "optimizer.kind=muon"]
        + ["optimizer.schedule=wsd", "optimizer.final_fraction=0", "optimizer.warmup_steps=50"],
        (16, 64),
        1024,
        [0, 1, 2],
        rates=[4e-3, 8e-3, 16e-3],
        indents=[2, 4, 8, 3, 7, 11],
        threshold=1000,
        # With these the Transformer learns to copy within so short a run.
        qk_norm=True,
        full_heads=4,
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
        begun = (path.parent / "runs").exists()
        write = storage.write_atomically if begun else program.write_input
        write(path, first_merges(scale.vocab_size, scale.indents))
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
    scorer = functools.partial(score, config, suite, scale.threshold)
    return Sweep(points, scale.rates, scale.seeds, scorer)


def based(
    model: ModelConfig, scale: Scale, *, window: int = 0, feature_dim: int = 16, decay: bool = True
) -> ModelConfig:
    heads = min(16, max(1, model.width // 32))
    settings = {
        "taylor": mixers.TaylorConfig(heads, feature_dim, decay),
        "window": mixers.WindowConfig(
            heads, window=window or scale.windows[0], qk_norm=scale.qk_norm
        ),
    }
    return dataclasses.replace(model, mixers=settings)


def rivals(model: ModelConfig, scale: Scale) -> dict[str, ModelConfig]:
    ours = based(model, scale)
    if not scale.changes:
        transformer, mamba = (
            load_config(f"{name}_360m").model for name in ("transformer", "mamba")
        )
        return {"BASED": ours, "Transformer++": transformer, "Mamba": mamba}
    heads = scale.full_heads or ours.mixers["window"].heads
    full = mixers.AttentionConfig(heads, rotary_fraction=0.5, qk_norm=scale.qk_norm)
    transformer = dataclasses.replace(ours, layers=("attention",), mixers={"attention": full})
    mamba = dataclasses.replace(ours, layers=("mamba",), mixers={}, mlp="none")
    models = {
        "BASED": ours,
        "Transformer++": matched(transformer, ours, "mlp_width"),
        "Mamba": matched(matched(mamba, ours, "depth"), ours, "width"),
    }
    if scale.threshold:
        local = dataclasses.replace(ours, layers=("conv",), mixers={})
        models["Convolutions alone"] = matched(local, ours, "mlp_width")
    return models


def ablations(model: ModelConfig, scale: Scale) -> dict[str, ModelConfig]:
    """A removed layer's place goes to the kinds that remain, and the MLP evens the parameters."""
    ours, wider = based(model, scale), scale.windows[1]

    def without(base: ModelConfig, removed: set[str], instead: list[str]) -> ModelConfig:
        turns = itertools.cycle(instead)
        layers = tuple(next(turns) if name in removed else name for name in base.layer_names)
        return dataclasses.replace(base, layers=layers)

    variants = {
        "no window": without(ours, {"window"}, ["conv"]),
        "no convolution": without(ours, {"conv"}, ["window", "taylor"]),
        "neither": without(ours, {"window", "conv"}, ["taylor"]),
        "no decay": based(model, scale, decay=False),
        **{f"d' = {dim}": based(model, scale, feature_dim=dim) for dim in (8, 24, 32)},
        f"window {wider}": based(model, scale, window=wider),
    }
    return {"BASED": ours} | {name: matched(v, ours, "mlp_width") for name, v in variants.items()}


def matched(model: ModelConfig, target: ModelConfig, field: str) -> ModelConfig:
    """`model`, with `field` set to come as near as it can to the target's parameter count."""

    def resized(size: Any) -> ModelConfig:
        return dataclasses.replace(model, **{field: size})

    goal, start = Blueprint(target).parameters, getattr(model, field) or 1
    return resized(nearest(lambda size: Blueprint(resized(size)).parameters, goal, start))


def first_merges(vocab_size: int, indents: Sequence[int] = ()) -> str:
    """GPT-2's tokenizer cut to its commonest pieces, since a small model's head would dwarf it."""
    fields = json.loads(tokenizers.open_tokenizer("gpt2").to_json())
    model, end, kept = fields["model"], fields["added_tokens"][0], vocab_size - 1 - len(indents)
    model["vocab"] = {word: index for word, index in model["vocab"].items() if index < kept}
    model["merges"] = model["merges"][: kept - 256]
    for index, spaces in enumerate(indents, kept):
        left = 1 << (spaces - 1).bit_length() - 1
        model["merges"].append(f"{SPACE * left} {SPACE * (spaces - left)}")
        model["vocab"][SPACE * spaces] = index
    model["vocab"][end["content"]] = end["id"] = vocab_size - 1
    return json.dumps(fields)


def score(
    config: Any,
    suite: Suite | None,
    threshold: int | None,
    model: Any,
    data: Any,
    split: Any,
    mesh: Any,
    settings: Any,
) -> Row:
    if split == "validation":
        return held_out_scores(model, data, split, mesh, settings)
    training = open_source(
        config.data.train,
        data.tokenizer,
        text_field=config.data.text_field,
        format=config.data.format,
    )
    scaled = min(PAPER_THRESHOLD, math.ceil(PAPER_THRESHOLD * len(training) / PAPER_TOKENS))
    rows, size = data.held_out["test"].joined, settings.batch_size // settings.microbatches
    members = RecallSlice(rows, training, threshold or scaled)
    scores = pooled([tally(model, rows, data.tokenizer, mesh, size, members, False)])
    if suite is not None:
        scores |= suite.run(TextModel(model, data.tokenizer, mesh, config.data.length, size))[0]
    return scores


if __name__ == "__main__":
    raise SystemExit(
        sweep_program.main("language_modeling", __doc__, plan, draw, define_flags, brief=True)
    )
