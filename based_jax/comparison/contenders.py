"""The models of a comparison: each layer in the same frame, at the same state and parameters."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from based_jax.config.loading import from_fields, to_fields
from based_jax.config.schema import Config
from based_jax.config.yaml_text import parse_yaml
from based_jax.model.weights import Blueprint
from based_jax.nn import kinds
from based_jax.nn.settings import default_of
from based_jax.sweeps import budgets
from based_jax.sweeps.runner import Point
from pallas_kernels.errors import UserError

BASED = "based"
BASELINES = BASED, "gated_deltanet", "mamba2", "attention"
TITLES = {
    BASED: "BASED",
    "gated_deltanet": "Gated DeltaNet",
    "mamba2": "Mamba-2",
    "attention": "Attention",
}
STATE_SHARES = 0.5, 2
# Each head draws its own decay. With two, a seed can leave a layer no long memory at all.
LEAST_HEADS = 4
# With twice the channels, Mamba-2's keys would be half as wide as the other rules' at equal state.
_NARROW = {"mamba2": {"expansion": 1}}


class Part(NamedTuple):
    """A mixer or a block, with the settings that the user chose for it."""

    role: str
    made: Any
    settings: dict[str, Any]

    @classmethod
    def of(cls, role: str, given: Any) -> "Part":
        """From a kind, `kind {key: value}`, a dict with a `kind`, a class or a config."""
        if isinstance(given, str):
            kind, brace, rest = given.partition("{")
            settings = parse_yaml(brace + rest, f"the {role}") if brace else {}
            given = {"kind": kind.strip(), **settings}
        if isinstance(given, Mapping):
            settings = dict(given)
            return cls(role, kinds.of_kind(role, str(settings.pop("kind", None))), settings)
        config = kinds.config_of(role, given)
        chosen = [
            f.name for f in dataclasses.fields(config) if getattr(config, f.name) != default_of(f)
        ]
        return cls(role, kinds.class_for(config), {key: to_fields(config)[key] for key in chosen})

    def config(self, heads: int) -> Any:
        """A default number of heads is meant for a far wider model."""
        names = {field.name for field in dataclasses.fields(self.made.config_class)}
        fields = {"heads": heads} if "heads" in names else {}
        fields |= _NARROW.get(self.made.kind, {}) | self.settings
        return from_fields(self.made.config_class, fields, f"the {self.role}'s ")

    def __str__(self) -> str:
        """As a flag would give it."""
        settings = (
            json.dumps(self.settings).replace('"', "")
            if _is_plain(self.settings)
            else json.dumps(self.settings)
        )
        return f"{self.made.kind} {settings}" if self.settings else self.made.kind


def _is_plain(settings: dict[str, Any]) -> bool:
    return all(isinstance(value, int | float) for value in settings.values())


class Contender(NamedTuple):
    """A model on text, from which each task's follows.

    Attributes:
        other_states: its models at other budgets of state, for that curve.
        note: why its state or its parameters are not those of BASED, if they are not.
    """

    name: str
    config: Config
    other_states: tuple[Config, ...] = ()
    note: str | None = None


def baseline(given: Any, frame: Config) -> Contender:
    if isinstance(given, str) and given == BASED:
        return _matched(TITLES[BASED], frame, frame, [])
    return contender(Part.of("mixer", given), None, frame)


def contender(mixer: Part, block: Part | None, frame: Config) -> Contender:
    """The mixer takes the place of all layers but the frame's first, and the block of all."""
    model, (first, *others) = frame.model, frame.model.layer_names
    heads = max(getattr(model.mixers[name], "heads", 1) for name in model.layer_names)
    heads = max(heads, math.gcd(LEAST_HEADS, model.width))
    model = dataclasses.replace(
        model,
        layers=(first, *["mixer"] * max(1, len(others))),
        depth=None,
        mixers={first: model.mixers[first], "mixer": mixer.config(heads)},
        per_layer={name: x for name, x in model.per_layer.items() if name == first},
        block=model.block if block is None else block.config(heads),
    )
    parts = [mixer] if block is None else [block, *[mixer] * (mixer.made.kind != "none")]
    name = " with ".join(TITLES.get(str(part)) or re.sub(r"^\S*:", "", str(part)) for part in parts)
    chosen = [key for part in parts for key in part.settings]
    return _matched(name, dataclasses.replace(frame, model=model), frame, chosen)


def _matched(name: str, config: Config, frame: Config, chosen: list[str]) -> Contender:
    """A size that the user chose stands, and so does a state that grows with the length."""
    length, budget = frame.length, Blueprint(frame.model)
    state, own = sum(budget.state_bytes(length)), Blueprint(config.model)
    point, shares, note = Point({}, config), [1.0], None
    if sum(own.state_bytes(2 * length)) > sum(own.state_bytes(length)):
        shares, note = [], "Its state grows with the length, so it is not matched."
    elif (key := budgets.state_key(point)) is None:
        shares, note = [], "No one key sets its state, so that is as given."
    elif key.field in chosen:
        shares, note = [], f"Its state is as given, since you set {key.field}."
    sized = [point]
    if shares:
        wanted = [round(share * state) for share in (1, *STATE_SHARES)]
        sized = budgets.sized([point], "state_bytes", wanted, ())
    if config.model.mlp in ("none", "identity"):
        raise UserError("parameters are matched through the MLP, so the model needs one")
    sized = budgets.sized(sized, "parameters", [budget.parameters], ["model.mlp_width"])
    first, *others = (point.config for point in sized)
    for what, fit in (sized[0].budgets or {}).items():
        if not fit["close"]:
            off = fit["measured"] / fit["budget"] - 1
            miss = f"Its {what.replace('_', ' ')} miss the budget by {off:+.0%}."
            note = f"{note} {miss}" if note else miss
    return Contender(name, first, tuple(other for other in others if other != first), note)
