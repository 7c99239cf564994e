"""A family's settings as a table, each row of which reads its config.json and writes it.

Rows meet in a flat dict of our settings, with keys such as `width` and `attention.heads`.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from based_jax.blocks import SwiGLUConfig
from based_jax.model import equivalence
from based_jax.model.config import MAX_DEPTH, ModelConfig
from based_jax.nn import kinds
from based_jax.weights.formats.settings import REQUIRED, Settings

Flat = dict[str, Any]


class Row(NamedTuple):
    """`read` gives our settings from theirs and ours so far, and `write` theirs from ours."""

    read: Callable[[Settings, Flat], Flat]
    write: Callable[[Flat], Flat]


def same(theirs: str, ours: str, kind: type = int, default: Any = REQUIRED) -> Row:
    """One of their settings is one of ours, or several that are separated by spaces."""

    def read(settings: Settings, _: Flat) -> Flat:
        readers: Any = {int: settings.size, float: settings.number, bool: settings.switch}
        return dict.fromkeys(ours.split(), readers[kind](theirs, default))

    return Row(read, lambda flat: {theirs: flat[ours.split()[0]]})


def fixed(theirs: str, *allowed: Any, default: Any = REQUIRED) -> Row:
    """A setting of theirs that we implement only at these values."""

    def read(settings: Settings, _: Flat) -> Flat:
        settings.require(theirs, *allowed, default=default)
        return {}

    return Row(read, lambda _: {theirs: allowed[0]})


def checked(theirs: str, *allowed: Any) -> Row:
    """`fixed`, for a setting that only some tools write."""
    return Row(fixed(theirs, *allowed).read, lambda _: {})


def implied(ours: str, value: Any) -> Row:
    """A setting of ours that is the same throughout the family."""
    return Row(lambda *_: {ours: value}, lambda _: {})


def all_layers(depth: str, kind: str) -> Row:
    return Row(
        lambda settings, _: {"layers": [kind] * depth_in(settings, depth)},
        lambda flat: {depth: len(flat["layers"])},
    )


def listed_layers(mixers: Mapping[str, str], default: Callable[[Settings, int], list[str]]) -> Row:
    """From `layer_types`, whose words `mixers` maps to kinds. The first for each is written."""

    def read(settings: Settings, _: Flat) -> Flat:
        depth = depth_in(settings, "num_hidden_layers")
        words = settings.get("layer_types", list, default(settings, depth))
        if len(words) != depth or any(str(word) not in mixers for word in words):
            raise settings.refuse("layer_types", words)
        return {"layers": [mixers[word] for word in words]}

    def write(flat: Flat) -> Flat:
        words = {kind: word for word, kind in reversed(list(mixers.items()))}
        types = [words[kind] for kind in flat["layers"]]
        return {"num_hidden_layers": len(types), "layer_types": types}

    return Row(read, write)


def depth_in(settings: Settings, key: str) -> int:
    if (depth := settings.size(key)) > MAX_DEPTH:
        raise settings.refuse(key, depth)
    return depth


@dataclasses.dataclass(frozen=True)
class SettingsTable:
    """How a family's config.json says what a `ModelConfig` does.

    Attributes:
        kinds: the mixers that the family has.
        rows: read in this order.
        inert: patterns for their keys that change no logit.
    """

    kinds: Sequence[str]
    rows: Sequence[Row]
    inert: Sequence[str] = ()

    def read(self, settings: Settings) -> ModelConfig:
        flat: Flat = {}
        for row in self.rows:
            flat |= row.read(settings, flat)
        settings.refuse_mathematical(*self.inert)
        if flat.get("attention.head_dim") == flat["width"] / flat.get("attention.heads", 1):
            del flat["attention.head_dim"]
        layers = tuple(flat.pop("layers"))
        mixers = {kind: _mixer(kind, flat) for kind in dict.fromkeys(layers)}
        pattern = {"layers": layers[:1], "depth": len(layers)} if len(mixers) == 1 else {}
        model: Flat = {"layers": layers, "mixers": mixers} | _within(flat, "") | pattern
        return ModelConfig(**model)

    def write(self, config: ModelConfig) -> Flat:
        """Each kind of layer is described by its first. Reading it back shows what that lost."""
        layers = [config.layer(name) for name in config.layer_names]
        flat = equivalence.model_settings(config)
        flat["layers"] = [kinds.class_for(layer.mixer).kind for layer in layers]
        parts = [*map(_stand_in, self.kinds), SwiGLUConfig()]
        for layer in reversed(layers):
            parts += [*kinds.with_inner(layer.mixer), layer.mlp]
            if kinds.class_for(layer.mlp).kind != "none":
                flat["mlp_width"] = layer.mlp_width
        for part in parts:
            for key, value in equivalence.part_settings(part, config.width).items():
                flat[f"{_section(kinds.class_for(part).kind)}.{key}"] = value
        return {key: value for row in self.rows for key, value in row.write(flat).items()}


def _mixer(kind: str, flat: Flat) -> Any:
    """A `parallel` one holds the mixers that `parallel.kinds` lists, each named for its kind."""
    config_class = kinds.of_kind("mixer", kind).config_class
    names = {field.name for field in dataclasses.fields(config_class)}
    settings = {k: v for k, v in _within(flat, _section(kind)).items() if k in names}
    if inner := flat.get(f"{kind}.kinds"):
        settings["mixers"] = {name: _mixer(name, flat) for name in inner}
    return config_class(**settings)


def _section(kind: str) -> str:
    return "attention" if kind == "window" else kind


def _within(flat: Flat, section: str) -> Flat:
    return {k.rpartition(".")[2]: v for k, v in flat.items() if k.rpartition(".")[0] == section}


def _stand_in(kind: str) -> Any:
    """Their configs describe every kind of layer, even one that a model does not use."""
    return _mixer(kind, {f"{_section(kind)}.heads": 1})
