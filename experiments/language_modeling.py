"""Table 1, BASED and its rivals on the same tokens in the same order; and Table 6, ablations."""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from absl import flags
from etils import epath
from flax import nnx
from jax.sharding import Mesh

import based_jax
from based_jax import Config, LanguageModel, ModelConfig, UserError, mixers, plots, sweeps
from based_jax.data import open_source
from based_jax.evaluation import held_out_scores
from experiments import program
from experiments.fitting import matched
from experiments.program import Flags, Row

# The paper's threshold is taken to be for its 10B training tokens.
PAPER_THRESHOLD = 1250
PAPER_TOKENS = 10**10
PERPLEXITIES = {"Perplexity": "test", "On the slice": "test_slice", "On the rest": "test_other"}
LONGER, CHECKPOINTS, TRACKED = 4, 8, 100_000
SPACE = "Ġ"  # As GPT-2 spells it.


class Scale(NamedTuple):
    """Changes to `based_360m`, two windows to compare, and how many of GPT-2's ids to keep.

    `indents` are the runs of spaces that get ids too. `threshold` is the recall slice's. With
    `rates`, each model's is searched for, and Table 1 then trains for `LONGER` times the steps.
    """

    changes: list[str]
    windows: tuple[int, int]
    vocab_size: int | None
    seed: int = 0
    feature_dim: int = 16
    other_dims: Sequence[int] = (8, 24)
    rates: Sequence[float] = ()
    indents: Sequence[int] = ()
    threshold: int | None = None
    qk_norm: bool = False


_SMALL = [
    "data.required=false",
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
    ),
    "laptop": Scale(
        [*_SMALL, "model.width=64", "model.depth=3", "data.length=128", "train.steps=3000"]
        + ["train.batch_size=8", "train.eval_tokens=500_000", "train.log_every=100"]
        + ["model.mlp_width=128", "model.init_scale=2", "optimizer.kind=muon"]
        + ["optimizer.schedule=wsd", "optimizer.final_fraction=0", "optimizer.warmup_steps=50"],
        (16, 64),
        1024,
        feature_dim=13,  # At the paper's 16, BASED would have a third more state than Mamba.
        other_dims=[],  # The frontier measures those, for less.
        rates=[4e-3, 8e-3, 16e-3],
        indents=[2, 4, 8, 3, 7, 11],
        threshold=1000,
        qk_norm=True,
    ),
    "paper": Scale([], (64, 128), None, seed=1111),
}


def define_flags(values: Flags) -> None:
    program.define_data(values, test=True)
    flags.DEFINE_multi_enum("table", ["1", "6"], ["1", "6"], "Which tables to make.", values)
    flags.DEFINE_multi_string("set", [], "Overrides for every run, such as mesh.fsdp=8.", values)
    text = "lm-eval tasks for the runs not yet finished; at `paper` scale, the paper's if unset."
    flags.DEFINE_list("tasks", None, text, values)


def plan(values: Flags, workdir: epath.Path) -> sweeps.Sweep:
    if not (values.data and values.eval_data and values.test_data):
        raise UserError("give --data, --eval_data and --test_data")
    scale = SCALES[values.scale]
    changes = []
    if scale.vocab_size:
        path = workdir / "tokenizer.json"
        program.write(path, first_merges(scale.vocab_size, scale.indents))
        changes = [
            f"data.tokenizer={json.dumps(str(path))}",
            f"model.vocab_size={scale.vocab_size}",
        ]
    config = based_jax.load_config("based_360m", [*scale.changes, *changes, *values.set])
    config = program.with_data(values, config)
    tables = {"1": rivals, "6": ablations}
    points = []
    for table in values.table:
        for name, model in tables[table](config.model, scale).items():
            labels = {"table": int(table), "model": name}
            point = sweeps.Point(labels, dataclasses.replace(config, model=model), fixed_steps=True)
            points.append(lengthened(point) if table == "1" and scale.rates else point)
    paper_tasks = ["paper_zero_shot", "paper_recall"] if values.scale == "paper" else []
    tasks = paper_tasks if values.tasks is None else values.tasks
    if tasks and not values.cost:  # So that missing data shows before any training.
        untrained = LanguageModel(based_jax.load_config("tiny").model, rngs=nnx.Rngs(0))
        based_jax.evaluate(untrained, "bytes", tasks=tasks, limit=1)
    points = points[:5] if values.scale == "smoke" else points
    scorer = functools.partial(score, config, tasks, scale.threshold)
    if scale.rates:
        return program.fair(points, scale.rates, score=scorer)
    return sweeps.Sweep(points, seeds=[scale.seed], score=scorer)


def lengthened(point: sweeps.Point) -> sweeps.Point:
    """Its rate is still chosen on the short run."""
    steps = LONGER * point.config.train.steps
    train = dataclasses.replace(
        point.config.train,
        steps=steps,
        checkpoint_every=steps // CHECKPOINTS,
        keep_checkpoints=CHECKPOINTS,
    )
    config = dataclasses.replace(point.config, train=train)
    return point._replace(config=config, tuned_on=point.config)


def based(model: ModelConfig, scale: Scale, window: int = 0, **taylor: Any) -> ModelConfig:
    heads = min(16, max(1, model.width // 32))
    taylor = {"feature_dim": scale.feature_dim, "decay": True} | taylor
    settings = {
        "taylor": mixers.TaylorConfig(heads=heads, **taylor),
        "window": mixers.WindowConfig(
            heads=heads, window=window or scale.windows[0], qk_norm=scale.qk_norm
        ),
    }
    return dataclasses.replace(model, mixers=settings)


def evened(model: ModelConfig, scale: Scale, variant: ModelConfig) -> ModelConfig:
    """With the MLP that gives it the parameters of BASED at the paper's d'."""
    return matched(variant, based(model, scale, feature_dim=16), "mlp_width")


def without(model: ModelConfig, removed: set[str], instead: list[str]) -> ModelConfig:
    turns = itertools.cycle(instead)
    layers = tuple(next(turns) if name in removed else name for name in model.layer_names)
    return dataclasses.replace(model, layers=layers)


def rivals(model: ModelConfig, scale: Scale) -> dict[str, ModelConfig]:
    ours = based(model, scale)
    if not scale.changes:
        transformer, mamba = (
            based_jax.load_config(f"{name}_360m").model for name in ("transformer", "mamba")
        )
        return {"BASED": ours, "Transformer++": transformer, "Mamba": mamba}
    heads = ours.mixers["window"].heads
    full = mixers.AttentionConfig(heads=heads, rotary_fraction=0.5, qk_norm=scale.qk_norm)
    transformer = dataclasses.replace(ours, layers=("attention",), mixers={"attention": full})
    mamba = dataclasses.replace(ours, layers=("mamba",), mixers={}, mlp="none")
    target = based(model, scale, feature_dim=16)
    return {
        "BASED": evened(model, scale, ours),
        "Transformer++": evened(model, scale, transformer),
        "Mamba": matched(matched(mamba, target, "depth"), target, "width"),
        "BASED without Taylor": evened(model, scale, without(ours, {"taylor"}, ["conv"])),
    }


def ablations(model: ModelConfig, scale: Scale) -> dict[str, ModelConfig]:
    """A removed layer's place goes to the kinds that remain."""
    ours = based(model, scale)
    wider = scale.windows[1]
    variants = {
        "BASED": ours,
        "no window": without(ours, {"window"}, ["conv"]),
        "no Taylor": without(ours, {"taylor"}, ["conv"]),
        "no convolution": without(ours, {"conv"}, ["window", "taylor"]),
        "Taylor alone": without(ours, {"window", "conv"}, ["taylor"]),
        "no decay": based(model, scale, decay=False),
        **{f"d' = {dim}": based(model, scale, feature_dim=dim) for dim in scale.other_dims},
        f"window {wider}": based(model, scale, window=wider),
    }
    return {name: evened(model, scale, variant) for name, variant in variants.items()}


def first_merges(vocab_size: int, indents: Sequence[int] = ()) -> str:
    """GPT-2's tokenizer cut to its commonest pieces, since a small model's head would dwarf it."""
    fields = json.loads(based_jax.load_tokenizer("gpt2").to_json())
    model = fields["model"]
    end = fields["added_tokens"][0]
    kept = vocab_size - 1 - len(indents)
    model["vocab"] = {word: index for word, index in model["vocab"].items() if index < kept}
    model["merges"] = model["merges"][: kept - 256]
    for index, spaces in enumerate(indents, kept):
        left = 1 << (spaces - 1).bit_length() - 1
        model["merges"].append(f"{SPACE * left} {SPACE * (spaces - left)}")
        model["vocab"][SPACE * spaces] = index
    model["vocab"][end["content"]] = end["id"] = vocab_size - 1
    return json.dumps(fields)


def score(
    config: Config,
    tasks: Sequence[str],
    threshold: int | None,
    model: LanguageModel,
    data: Any,
    split: str,
    mesh: Mesh,
    settings: Any,
) -> Row:
    if split == "validation":
        return held_out_scores(model, data, split, mesh, settings)
    batch_size = settings.batch_size // settings.microbatches
    options = {"mesh": mesh, "tasks": tasks, "max_tokens": settings.eval_tokens}
    return sliced(model, data.tokenizer, config, config.data.test, threshold, batch_size, **options)


def sliced(
    model: LanguageModel,
    tokenizer: Any,
    config: Config,
    held_out: Sequence[str],
    threshold: int | None,
    batch_size: int,
    **options: Any,
) -> Row:
    text = config.data
    reading: Row = {"text_field": text.text_field, "format": text.format}
    if threshold is None:
        tokens = len(open_source(text.train, tokenizer, strict=text.strict, **reading))
        threshold = min(PAPER_THRESHOLD, math.ceil(PAPER_THRESHOLD * tokens / PAPER_TOKENS))
    return based_jax.evaluate(
        model,
        tokenizer,
        held_out,
        train_data=text.train,
        length=text.length,
        batch_size=batch_size,
        slice_threshold=threshold,
        **reading,
        **options,
    )


def track(rows: list[Row], values: Flags, workdir: epath.Path) -> Row:
    """The slice of the validation data at each checkpoint, which shows when copying is learned."""
    scale = SCALES[values.scale]
    tables = (one for one in sweeps.results(rows) if one.labels["table"] == 1)
    runs = [row for one in tables for row in one.rows if row["test"] and scale.rates]

    def curve(row: Row) -> Row:
        folder = workdir / "runs" / row["run"]
        config = based_jax.load_config(folder / "config.yaml")
        tokenizer = based_jax.load_tokenizer(folder)
        every, batch_size = config.train.checkpoint_every, config.train.batch_size
        steps, found = list(range(every, row["steps"] + 1, every)), []
        for step in steps:
            model = based_jax.load(folder, step=step)
            data = config, config.data.eval, scale.threshold, batch_size
            found.append(sliced(model, tokenizer, *data, max_tokens=TRACKED)["slice_perplexity"])
        return {"model": row["point"]["model"], "seed": row["seed"], "steps": steps, "slice": found}

    curves = [
        program.remembered(
            workdir / "curves" / f"{row['run']}.json", [], functools.partial(curve, row)
        )
        for row in runs
        if (workdir / "runs" / row["run"]).exists()  # An adopted row has no checkpoints.
    ]
    if curves:
        _draw_curves(curves, workdir / "slice_by_step.png")
    return {"curves": curves}


def draw(rows: list[Row], workdir: epath.Path) -> None:
    """Writes table1.md, its plot, and table6.md."""
    for table, group in itertools.groupby(sweeps.results(rows), lambda r: r.labels["table"]):
        results = {result.labels["model"]: result for result in group}
        program.write(workdir / f"table{table}.md", _table(results))
        if table == 1:
            _draw_perplexities(results, workdir / "language_modeling.png")


def _table(results: dict[str, sweeps.Result]) -> str:
    """A cell is the seeds' mean and range. The last column counts the seeds."""
    scores = {title: (f"{prefix}_perplexity", 1) for title, prefix in PERPLEXITIES.items()}
    for test in (row["test"] or {} for result in results.values() for row in result.rows):
        for index, task in enumerate(test.get("tasks", [])):
            if "contains" in task:
                scores[task["task"]] = f"test_tasks.{index}.contains", 100
        for index, group in enumerate(test.get("groups", [])):
            scores[group["group"]] = f"test_groups.{index}.score", 100
    scores["Slice's share, %"] = "test_slice_share", 100
    header = ["Model", "Parameters", "State bytes", *scores, "Seeds"]
    lines = [header, ["---"] * len(header)]
    for name, result in results.items():
        line = [name, *(f"{result.rows[0][size]:,}" for size in ("parameters", "state_bytes"))]
        for key, factor in scores.values():
            mean, least, most = factor * np.array(result.spread(key))
            line.append(f"{mean:.1f}" + (f" ({least:.1f} to {most:.1f})" if least < most else ""))
        seeds = [str(len(result.rows))]
        if diverged := sum(row["status"] == "diverged" for row in result.rows):
            seeds.append(f"{diverged} diverged")
        lines.append([*line, "; ".join(seeds)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _draw_perplexities(results: dict[str, sweeps.Result], path: epath.Path) -> None:
    """Error bars are the seeds' mean 95% interval over the test's windows."""

    def interval(result: sweeps.Result, prefix: str) -> tuple[float, float, float]:
        """The mean, and how far the interval reaches below and above it."""
        mean, low, high = (result.spread(prefix + key)[0] for key in ("perplexity", "low", "high"))
        return mean, mean - low, high - mean

    with plots.panels(path, 3, size=(4, 3.6)) as (*panels, reach):
        for axes, title in zip(panels, ["On the slice", "On the rest"], strict=True):
            part = PERPLEXITIES[title]
            plots.draw_bars(axes, results, f"{part}_perplexity")
            means, *bars = np.transpose([interval(r, f"{part}_") for r in results.values()])
            axes.errorbar(means, range(len(means)), xerr=bars, fmt="none", capsize=6, color="C0")
            axes.set(title=title, xlabel="perplexity")
        panels[1].set_yticks([])
        for marker, (name, result) in zip("osD^v", results.items(), strict=False):
            if ranges := (result.rows[0]["test"] or {}).get("by_distance"):
                prefixes = (f"test_by_distance.{index}." for index in range(len(ranges)))
                means, *bars = np.transpose([interval(result, prefix) for prefix in prefixes])
                names = ["{from} to {to}".format(**scores) for scores in ranges]
                reach.errorbar(names, means, bars, marker=marker, capsize=3, label=name)
        reach.set(title="The slice, by distance", xlabel="tokens since the earlier mention")
        reach.set(ylabel="perplexity", ylim=(0, None))


def _draw_curves(curves: list[Row], path: epath.Path) -> None:
    with plots.panels(path) as (axes,):
        by_model = itertools.groupby(curves, lambda curve: curve["model"])
        for index, (name, seeds) in enumerate(by_model):
            look: Row = {"color": f"C{index}", "marker": "osD^v"[index]}
            lines = [axes.plot(curve["steps"], curve["slice"], **look)[0] for curve in seeds]
            lines[0].set_label(name)
        axes.set(xlabel="step", ylabel="perplexity", title="The slice of the validation data")
        plots.log_axis(axes, "y")


if __name__ == "__main__":
    raise SystemExit(
        program.sweep_main("language_modeling", __doc__, plan, draw, define_flags, track)
    )
