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
        note: why its state or its parameters are not BASED's, or which of several keys was turned.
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
    if config.model.mlp in ("none", "identity"):
        raise UserError("parameters are matched through the MLP, so the model needs one")
    budget, point = Blueprint(frame.model), Point({}, config)
    key, notes = _key_to_turn(point, frame.length, chosen)

    def with_parameters(points: list[Point], through: object = "model.mlp_width") -> list[Point]:
        return budgets.sized(points, "parameters", [budget.parameters], [str(through)])

    if key is None:
        first, *others = with_parameters([point])
    else:
        state = sum(budget.state_bytes(frame.length))
        wanted = [round(share * state) for share in (1, *STATE_SHARES)]
        first, *others = with_parameters(budgets.sized([point], "state_bytes", wanted, [str(key)]))
        # A state that is a vector costs weights for each entry, and would leave no MLP.
        if (excess := _miss(first, "parameters")) > 0:
            first, *others = with_parameters(with_parameters([point], key))
            notes.append(
                f"BASED's state would take {1 + excess:.1f} times the parameters, "
                "so it has a smaller one."
            )
    for what in first.budgets or {}:
        if off := _miss(first, what):
            notes.append(f"Its {what.replace('_', ' ')} miss the budget by {off:+.0%}.")
    states = tuple(other.config for other in others if other.config != first.config)
    return Contender(name, first.config, states, " ".join(notes) or None)


def _key_to_turn(
    point: Point, length: int, chosen: list[str]
) -> tuple[budgets.Key | None, list[str]]:
    """With any note. A size that the user chose stands, and so does a state that grows."""
    own = Blueprint(point.config.model)
    if sum(own.state_bytes(2 * length)) > sum(own.state_bytes(length)):
        return None, ["Its state grows with the length, so it is not matched."]
    if not (keys := budgets.state_keys(point)):
        return None, ["No key of its config sets its state, so that is as given."]
    if not (free := [key for key in keys if key.field not in chosen]):
        return None, [f"Its state is as given, since you set {', '.join(k.field for k in keys)}."]
    key = min(free, key=lambda key: key.field == "heads")
    note = f"It is sized through {key.field}, and its `state_key` can name another field."
    return key, [note] if free[1:] else []


def _miss(point: Point, what: str) -> float:
    """How far it is over that budget, as a share, or 0 if it is close."""
    fit = (point.budgets or {})[what]
    return 0 if fit["close"] else fit["measured"] / fit["budget"] - 1
