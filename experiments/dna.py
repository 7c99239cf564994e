"""Pretrains on a genome, and fine-tunes a classifier, each beside its simplest baseline."""

import itertools
import json
from typing import Any, NamedTuple

import numpy as np
from absl import flags
from etils import epath

from based_jax import load_config
from based_jax.checkpoints.run_folder import RunFolder
from based_jax.config.loading import from_fields, with_overrides
from based_jax.config.schema import Config
from based_jax.data import fasta, prepare, tokenizers
from based_jax.data.labelled import LabelledData
from based_jax.data.sources import open_source
from based_jax.data.training_data import TextData
from based_jax.evaluation.held_out import held_out_scores
from based_jax.sweeps import rows as sweep_rows
from based_jax.sweeps.identity import run_id
from based_jax.sweeps.plots import draw_sweep
from based_jax.sweeps.rows import Row
from based_jax.sweeps.runner import Point, Sweep
from based_jax.system import storage
from based_jax.system.mesh import make_mesh
from based_jax.training.loop import sitting
from based_jax.training.step import Trainer
from experiments import program, sweep_program
from pallas_kernels.errors import UserError

SHARES = {"train": (0, 0.9), "valid": (0.9, 0.95), "test": (0.95, 1)}
TOKENS_A_STEP = 1 << 19


class Scale(NamedTuple):
    presets: list[str]
    lengths: list[int]
    changes: list[str]
    rates: list[float]
    fine_tuning: list[str]


_SMALL = ["model.dtype=float32", "model.mlp_width=null", "model.depth=3", "train.remat=none"]
_SMALL += ["model.mixers.taylor.heads=1", "model.mixers.window={heads: 1, window: 16}"]
SCALES = {
    "smoke": Scale(
        ["dna_1k"],
        [32],
        [*_SMALL, "model.width=8", "train.steps=2", "train.batch_size=2", "train.eval_tokens=64"],
        [3e-3],
        ["train.steps=2", "train.batch_size=4", "data.length=32"],
    ),
    "laptop": Scale(
        ["dna_1k"],
        [512],
        [*_SMALL, "model.width=32", "train.steps=500", "train.batch_size=8"],
        [5e-3],
        [
            "train.steps=400",
            "train.batch_size=16",
            "data.length=512",
            "optimizer.learning_rate=2e-3",
        ],
    ),
    "paper": Scale(
        ["dna_1k", "dna_transformer", "dna_mamba"],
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


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("fasta", None, "The genome.", values)
    text = (
        "Intervals marked train, valid and test. Without it, each record's last tenth is held out."
    )
    flags.DEFINE_string("bed", None, text, values)
    text = "Sequences to classify: a CSV or a Genomic Benchmarks folder."
    flags.DEFINE_string("labelled", None, text, values)
    flags.DEFINE_list("classes", ["0", "1"], "Their labels.", values)


def plan(values: flags.FlagValues) -> Sweep:
    if not values.fasta:
        raise UserError("give the genome as --fasta")
    scale, genome = SCALES[values.scale], storage.resolve(values.fasta)
    workdir = storage.resolve(values.workdir)
    bed = storage.resolve(values.bed) if values.bed else split_each_record(genome, workdir)
    for split in SHARES:
        regions, tokenizer = fasta.Regions(bed, split), tokenizers.DnaTokenizer()
        prepare.prepare([genome], workdir / split, tokenizer, regions=regions, wait=True)
    keys = {"data.train": "train", "data.eval": "valid", "data.test": "test"}
    data = [f"{key}={json.dumps([str(workdir / split)])}" for key, split in keys.items()]
    points = []
    for preset, length in itertools.product(scale.presets, scale.lengths):
        sizes = f"data.length={length}", f"train.batch_size={TOKENS_A_STEP // length}"
        config = load_config(preset, [*sizes, *scale.changes, *data])
        points.append(Point({"preset": preset, "length": length}, config))
    if values.labelled:  # A mistake in it should show before the pretraining.
        LabelledData(classifier(points[0].config, values))
    return Sweep(points, scale.rates)


def compare(rows: list[Row], values: flags.FlagValues) -> Row:
    """The baseline, and a classifier from each architecture's shortest model."""
    result: Row = {"base_frequency_perplexity": baseline(from_fields(Config, rows[0]["config"]))}
    if values.labelled:
        length, workdir = SCALES[values.scale].lengths[0], storage.resolve(values.workdir)
        shortest = [row for row, *_ in sweep_rows.chosen(rows) if row["point"]["length"] == length]
        result["classifiers"] = [fine_tune(row, values, workdir) for row in shortest if row["test"]]
    return result


def split_each_record(genome: epath.Path, workdir: epath.Path) -> epath.Path:
    sizes = [(name, sum(map(len, blocks))) for name, blocks in fasta.records(genome)]
    lines = [
        f"{name}\t{int(start * size)}\t{int(end * size)}\t{split}\n"
        for name, size in sizes
        for split, (start, end) in SHARES.items()
        if int(start * size) < int(end * size)
    ]
    program.write_input(workdir / "splits.bed", "".join(lines))
    return workdir / "splits.bed"


def baseline(config: Config) -> float:
    """The perplexity of the training bases' frequencies, on the models' test tokens."""
    data = TextData(config)
    source, held_out = open_source(config.data.train, data.tokenizer), data.held_out["test"].joined
    counts = np.zeros(data.tokenizer.vocab_size)
    for start in range(0, len(source), TOKENS_A_STEP):
        counts += np.bincount(source.tokens(start, start + TOKENS_A_STEP), minlength=len(counts))
    counts[data.tokenizer.unscored_id] = 0
    labels = np.concatenate([held_out[index].labels for index in range(len(held_out))])
    return float(np.exp(-np.log(counts[labels[labels >= 0]] / counts.sum()).mean()))


def classifier(pretrained: Config, values: flags.FlagValues, *changes: str) -> Config:
    data = {"train": [values.labelled], "eval": [], "test": [], "classes": values.classes}
    own = [f"data.{key}={json.dumps(value)}" for key, value in data.items()]
    return with_overrides(pretrained, [*SCALES[values.scale].fine_tuning, *own, *changes])


def fine_tune(row: Row, values: flags.FlagValues, workdir: epath.Path) -> Row:
    """Scored on the data's own test part, or if it has none, on the tenth that was held out."""
    pretrained, name = from_fields(Config, row["config"]), row["point"]["preset"]
    weights = str(workdir / "runs" / row.get("run", run_id(pretrained)))
    config = classifier(pretrained, values, f"train.init_from={json.dumps(weights)}")
    trainer, data = Trainer(config, make_mesh(config.mesh)), LabelledData(config)
    model, report = sitting(trainer, data, RunFolder(workdir / f"classifier-{name}"))
    if not report["finished"]:
        raise UserError("the fine-tuning was stopped; run the same command to go on")
    split: Any = "test" if "test" in data.held_out else "validation"
    scores = held_out_scores(model, data, split, trainer.mesh, config.train)
    return {"preset": name, "split": split} | scores


if __name__ == "__main__":
    raise SystemExit(sweep_program.main("dna", __doc__, plan, draw_sweep, define_flags, compare))
