"""Pretrains on a genome, and fine-tunes a classifier, beside rivals and simple baselines."""

import dataclasses
import itertools
import json
from typing import NamedTuple

import numpy as np
from absl import flags
from etils import epath

import based_jax
from based_jax import Config, UserError, plots, sweeps
from based_jax.data import fasta_lengths, open_data, open_source
from experiments import program
from experiments.fitting import matched
from experiments.program import Flags, Row

SHARES = {"train": (0, 0.9), "valid": (0.9, 0.95), "test": (0.95, 1)}
TOKENS_A_STEP = 1 << 19
BASES, LONGEST_CONTEXT = "ACGT", 10
PRESETS = ["dna_1k", "dna_transformer", "dna_mamba"]


class Scale(NamedTuple):
    presets: list[str]
    lengths: list[int]
    changes: list[str]
    rates: list[float]
    fine_tuning: list[str]


_SMALL = ["model.dtype=float32", "model.mlp_width=null", "model.depth=3", "train.remat=none"]
_NARROW = {
    "dna_1k": ["model.mixers.taylor.heads=1", "model.mixers.window={heads: 1, window: 16}"],
    "dna_transformer": ["model.mixers.attention.heads=2"],
    "dna_mamba": [],
}
SCALES = {
    "smoke": Scale(
        ["dna_1k"],
        [32],
        [*_SMALL, "model.width=8", "train.steps=2", "train.batch_size=2", "train.eval_tokens=64"],
        [3e-3],
        ["train.steps=2", "train.batch_size=4", "data.length=32"],
    ),
    "laptop": Scale(
        PRESETS,
        [512],
        [*_SMALL, "model.width=32", "train.steps=500", "train.batch_size=8"],
        [2.5e-3, 5e-3, 1e-2],
        [
            "train.steps=400",
            "train.batch_size=16",
            "data.length=512",
            "optimizer.learning_rate=2e-3",
        ],
    ),
    "paper": Scale(
        PRESETS,
        [1024, 4096, 8192],
        [],
        [3e-4, 8e-4, 2e-3],
        [
            "train.steps=4000",
            "train.batch_size=128",
            "data.length=1024",
            "optimizer.learning_rate=6e-4",
        ],
    ),
}


def define_flags(values: Flags) -> None:
    flags.DEFINE_string("fasta", None, "The genome.", values)
    text = (
        "Intervals marked train, valid and test. Without it, each record's last tenth is held out."
    )
    flags.DEFINE_string("bed", None, text, values)
    text = "Sequences to classify: a CSV or a Genomic Benchmarks folder."
    flags.DEFINE_string("labelled", None, text, values)
    flags.DEFINE_list("classes", ["0", "1"], "Their labels.", values)


def plan(values: Flags, workdir: epath.Path) -> sweeps.Sweep:
    if not values.fasta:
        raise UserError("give the genome as --fasta")
    scale = SCALES[values.scale]
    bed = values.bed or split_each_record(values.fasta, workdir / "splits.bed")
    for split in SHARES:
        store = workdir / split
        based_jax.prepare(values.fasta, store, tokenizer="dna", bed=bed, split=split, wait=True)
    keys = {"data.train": "train", "data.eval": "valid", "data.test": "test"}
    data = [f"{key}={json.dumps([str(workdir / split)])}" for key, split in keys.items()]
    points: list[sweeps.Point] = []
    is_small = values.scale != "paper"
    for preset, length in itertools.product(scale.presets, scale.lengths):
        sizes = f"data.length={length}", f"train.batch_size={TOKENS_A_STEP // length}"
        changes = [*sizes, *scale.changes, *_NARROW[preset] * is_small, *data]
        config = based_jax.load_config(preset, changes)
        if points and is_small:
            key = "depth" if config.model.mlp == "none" else "mlp_width"
            model = matched(config.model, points[0].config.model, key)
            config = dataclasses.replace(config, model=model)
        points.append(sweeps.Point({"preset": preset, "length": length}, config, fixed_steps=True))
    if values.labelled:  # A mistake in it should show before the pretraining.
        open_data(classifier(scale.presets[0], values))
    return (program.fair if values.scale == "laptop" else sweeps.Sweep)(points, scale.rates)


def split_each_record(genome: str, bed: epath.Path) -> epath.Path:
    lines = [
        f"{name}\t{int(start * size)}\t{int(end * size)}\t{split}\n"
        for name, size in fasta_lengths(genome)
        for split, (start, end) in SHARES.items()
        if int(start * size) < int(end * size)
    ]
    program.write(bed, "".join(lines))
    return bed


def compare(rows: list[Row], values: Flags, workdir: epath.Path) -> Row:
    """The baselines, and a classifier from each seed of each architecture's shortest model."""
    scale = SCALES[values.scale]
    result = markov_chains(workdir, rows[0]["config"]["train"]["eval_tokens"])
    if values.labelled:
        result["classifiers"] = [
            fine_tune(row, values, workdir)
            for one in sweeps.results(rows)
            for row in one.rows
            if one.labels["length"] == scale.lengths[0]
        ]
    return result


def markov_chains(workdir: epath.Path, limit: int | None) -> Row:
    """Test perplexities of the bases' frequencies, and of the chain that validates best."""
    seen = counted(workdir / "train")
    valid, test = (counted(workdir / split, limit) for split in ("valid", "test"))
    order = min(range(LONGEST_CONTEXT + 1), key=lambda order: perplexity(seen, valid, order))
    found = {"base_frequency_perplexity": perplexity(seen, test, 0), "markov_order": order}
    return found | {"markov_perplexity": perplexity(seen, test, order)}


def counted(store: epath.Path, most: int | None = None) -> np.ndarray:
    """How often each run of a context and one more base occurs, by its number in base 4."""
    tokenizer = based_jax.load_tokenizer("dna")
    digits = np.full(tokenizer.vocab_size, -1)
    digits[tokenizer.encode(BASES)] = range(len(BASES))
    places = len(BASES) ** np.arange(LONGEST_CONTEXT + 1)[::-1]
    source = open_source([str(store)], tokenizer)
    end = min(len(source), most or len(source))
    counts = np.zeros(len(BASES) * places[0])
    for start in range(0, end - LONGEST_CONTEXT, TOKENS_A_STEP):
        tokens = source.tokens(start, min(end, start + TOKENS_A_STEP + LONGEST_CONTEXT))
        runs = np.lib.stride_tricks.sliding_window_view(digits[tokens], len(places))
        counts += np.bincount(runs[(runs >= 0).all(axis=1)] @ places, minlength=len(counts))
    return counts


def perplexity(seen: np.ndarray, tested: np.ndarray, order: int) -> float:
    """With one added to every count."""
    shape = -1, len(BASES) ** order, len(BASES)
    seen, tested = (counts.reshape(shape).sum(axis=0) for counts in (seen, tested))
    chances = (seen + 1) / (seen + 1).sum(axis=1, keepdims=True)
    return float(np.exp(np.average(-np.log(chances), weights=tested)))


def classifier(pretrained: str | epath.Path, values: Flags, *changes: str) -> Config:
    data = {"train": [values.labelled], "eval": [], "test": [], "classes": values.classes}
    own = [f"data.{key}={json.dumps(value)}" for key, value in data.items()]
    return based_jax.load_config(pretrained, [*SCALES[values.scale].fine_tuning, *own, *changes])


def fine_tune(row: Row, values: Flags, workdir: epath.Path) -> Row:
    """Scored on the data's own test part, or if it has none, on the tenth that was held out."""
    labels = {"preset": row["point"]["preset"], "seed": row["seed"]}
    if row["status"] == "diverged":
        return labels | {"split": "none, since its pretraining diverged"}
    suffix = f"-{row['seed']}" if row["seed"] else ""
    run, folder = workdir / "runs" / row["run"], workdir / f"classifier-{labels['preset']}{suffix}"
    if not run.exists():
        return labels | {"split": "none, since its row was adopted without its run"}
    config = classifier(run / "config.yaml", values, f"train.init_from={json.dumps(str(run))}")
    program.finished(based_jax.train(config, folder))
    split = "test" if (epath.Path(values.labelled) / "test").is_dir() else "validation"
    return labels | {"split": split} | based_jax.evaluate(folder)


if __name__ == "__main__":
    raise SystemExit(
        program.sweep_main("dna", __doc__, plan, plots.draw_sweep, define_flags, compare)
    )
