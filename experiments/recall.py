"""What the three recall experiments share: data, recipe and models at each scale."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from based_jax import Config, describe, load_config, mixers
from based_jax.sweeps import Point, Sweep
from experiments import program
from experiments.fitting import nearest
from experiments.program import Row

_SMALLER = ["optimizer.hold_steps=1", "examples.fresh=true", "train.eval_every=null"]
_TESTED = "{length: 32, pairs: 8}, {length: 96, pairs: 24}"
CHANGES = {
    "smoke": [
        *_SMALLER,
        *("task.vocab_size=16", "model.vocab_size=16", "train.steps=2", "train.batch_size=4"),
        *("examples.train=[{length: 8, pairs: 2}]", "examples.test=[]", "examples.test_count=4"),
    ],
    "laptop": [
        *_SMALLER,
        *("task.vocab_size=128", "model.vocab_size=128", "train.batch_size=16"),
        # The smallest gets learning started. Every size that is tested is also trained on.
        f"examples.train=[{{length: 8, pairs: 2}}, {_TESTED}]",
        f"examples.test=[{_TESTED}]",
        "examples.test_count=256",
        *("train.log_every=250", "optimizer.warmup_steps=100", "optimizer.kind=muon"),
        *("train.steps=32_000", "train.min_steps=4000", "train.eval_every=250"),
        *("train.stop_gain=0.05", "optimizer.schedule=wsd", "optimizer.clip_norm=1"),
        # Every example is fresh, so dropout would only cost time.
        *("optimizer.decay_all=false", "model.embedding_dropout=0"),
    ],
    "paper": [],
}
RATES = {"smoke": [1e-2], "laptop": [5e-3, 1e-2], "paper": [1e-3, 3.16e-3, 1e-2, 3.16e-2]}
SEEDS = {"smoke": [0], "paper": [123, 124, 125]}
HARDEST = "test_sets.-1"

CONV = {"small_conv": mixers.SmallConvConfig()}
# Each update rule is one head after that convolution, and has no convolution of its own.
RULES: dict[str, Callable[[int], dict[str, Any]]] = {
    "Taylor": lambda n: {"taylor": mixers.TaylorConfig(heads=1, feature_dim=n)},
    "gated Taylor": lambda n: {"gated_taylor": mixers.GatedTaylorConfig(heads=1, feature_dim=n)},
    "Gated DeltaNet": lambda n: {
        "gated_deltanet": mixers.GatedDeltaNetConfig(heads=1, key_dim=n, taps=1)
    },
    "GLA": lambda n: {"gla": mixers.GLAConfig(heads=1, key_dim=n)},
    "scalar decay": lambda n: {
        "scalar_decay": mixers.ScalarDecayConfig(heads=1, key_dim=n, taps=1)
    },
    "plain linear": lambda n: {
        "linear": mixers.LinearConfig(heads=1, feature_map="pos_elu", feature_dim=n)
    },
    "log-linear": lambda n: {"log_linear": mixers.LogLinearConfig(heads=1, key_dim=n, taps=1)},
}
RULE_WIDTH = {"smoke": 32, "laptop": 32, "paper": 64}
RULE_TAYLOR_DIMS = {"smoke": [4], "laptop": [4, 6, 8], "paper": [8, 16, 24]}


@functools.cache
def base(scale: str) -> Config:
    return load_config("mqar_paper", CHANGES[scale])


def longest_test(scale: str) -> int:
    examples = base(scale).examples
    return max(variation["length"] for variation in examples.test or examples.train)


def point(
    scale: str, name: str, width: int, size: int | None, layers: dict[str, Any], **options: Any
) -> Point:
    """The paper's small model with these mixers. `size` is whatever else sets its state.

    A mixer that comes alone fills both layers.
    """
    names = tuple(layers) if len(layers) > 1 else (*layers, *layers)
    config = base(scale)
    model = dataclasses.replace(config.model, width=width, layers=names, mixers=layers, **options)
    labels = {"model": name, "width": width, "size": size}
    return Point(labels, dataclasses.replace(config, model=model))


def gated_rules(scale: str) -> list[str]:
    """The rules that join the paper's own figures."""
    return ["gated Taylor", "Gated DeltaNet", "GLA"] if scale == "paper" else []


def matched(scale: str, name: str, taylor_dim: int) -> Point:
    """The rule at the key width whose state comes closest to that of Taylor at this d'."""
    if name.endswith("Taylor"):
        return _rule(scale, name, taylor_dim)
    budget = _state_bytes(scale, "Taylor", taylor_dim)
    return _rule(scale, name, nearest(functools.partial(_state_bytes, scale, name), budget))


def _rule(scale: str, name: str, dim: int) -> Point:
    return point(scale, name, RULE_WIDTH[scale], dim, CONV | RULES[name](dim))


@functools.cache
def _state_bytes(scale: str, name: str, dim: int) -> int:
    return describe(_rule(scale, name, dim).config, length=longest_test(scale))["state_bytes"]


def sweep(scale: str, points: list[Point]) -> Sweep:
    if scale == "laptop":
        return program.fair(points, RATES[scale])
    return Sweep(points, RATES[scale], SEEDS[scale])


def model_name(row: Row) -> str:
    return row["point"]["model"]


def test_sets(row: Row) -> list[Row]:
    examples = row["config"]["examples"]
    return examples["test"] or examples["train"]


def described(sets: list[Row]) -> str:
    pairs, lengths = (sorted({variation[key] for variation in sets}) for key in ("pairs", "length"))
    spans = [f"{x[0]} to {x[-1]}" if x[1:] else x[0] for x in (pairs, lengths)]
    return "{} pairs in {} tokens".format(*spans)
