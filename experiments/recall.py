"""What the three recall experiments share: data, recipe and model at each scale."""

import dataclasses
import functools
from typing import Any

from based_jax import load_config, mixers
from based_jax.config.schema import Config
from based_jax.mixers.base import mixer_for
from based_jax.sweeps.rows import Row
from based_jax.sweeps.runner import Point, Sweep

_SMALLER = ["optimizer.hold_steps=1", "examples.fresh=true", "train.eval_every=null"]
_SMALL_TASK = [
    *_SMALLER,
    *("task.vocab_size=128", "model.vocab_size=128", "train.batch_size=32"),
    "examples.train=[{length: 8, pairs: 2}, {length: 48, pairs: 12}]",
    "examples.test=[{length: 48, pairs: 12}, {length: 128, pairs: 32}]",
    "examples.test_count=256",
]
CHANGES = {
    "smoke": [
        *_SMALLER,
        *("task.vocab_size=16", "model.vocab_size=16", "train.steps=2", "train.batch_size=4"),
        *("examples.train=[{length: 8, pairs: 2}]", "examples.test=[]", "examples.test_count=4"),
    ],
    "brief": [*_SMALL_TASK, "train.steps=2000", "train.log_every=100"],
    "laptop": [
        *_SMALL_TASK,
        *("train.log_every=250", "optimizer.warmup_steps=100"),
        *("train.steps=24_000", "train.min_steps=4000", "train.eval_every=250"),
        *("train.stop_gain=0.02", "optimizer.schedule=wsd", "optimizer.clip_norm=1"),
        # Every example is fresh, so dropout would only cost time.
        *("optimizer.decay_all=false", "model.embedding_dropout=0"),
    ],
    "paper": [],
}
RATES = {"smoke": [1e-2], "laptop": [3.16e-3, 1e-2], "paper": [1e-3, 3.16e-3, 1e-2, 3.16e-2]}
SEEDS = {"smoke": [0], "laptop": [0, 1, 2], "paper": [123, 124, 125]}
RATES["brief"], SEEDS["brief"] = RATES["laptop"], SEEDS["laptop"]

CONV = mixers.SmallConvConfig()
attention = functools.partial(mixers.AttentionConfig, heads=1, rotary_fraction=0, bias=True)
window = functools.partial(mixers.WindowConfig, heads=1, rotary_fraction=0, bias=True)
taylor = functools.partial(mixers.TaylorConfig, heads=1)


@functools.cache
def base(scale: str) -> Config:
    return load_config("mqar_paper", CHANGES[scale])


def point(scale: str, name: str, width: int, size: Any, layers: list, **options: Any) -> Point:
    """The paper's small model with these mixers. `size` is whatever else sets its state."""
    config, kinds = base(scale), tuple(mixer_for(mixer).kind for mixer in layers)
    settings = dict(zip(kinds, layers, strict=True))
    model = dataclasses.replace(config.model, width=width, layers=kinds, mixers=settings, **options)
    labels = {"model": name, "width": width, "size": size}
    return Point(labels, dataclasses.replace(config, model=model))


def sweep(scale: str, points: list[Point]) -> Sweep:
    return Sweep(points, RATES[scale], SEEDS[scale], fair=scale == "laptop")


def model_name(row: Row) -> str:
    return row["point"]["model"]


def hardest(row: Row) -> dict[str, Any]:
    """The scores on the last test set, which is longer and has more pairs than any in training."""
    return row["test"]["sets"][-1]


def describe_sets(row: Row, sets: slice = slice(None)) -> str:
    config = row["config"]
    variations = (config["examples"]["test"] or config["examples"]["train"])[sets]
    pairs, lengths = (sorted({v[key] for v in variations}) for key in ("pairs", "length"))
    spans = [f"{x[0]} to {x[-1]}" if x[1:] else x[0] for x in (pairs, lengths)]
    return "{} pairs in {} tokens".format(*spans)
