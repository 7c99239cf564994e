"""Whether two configs compute the same logits from the same weights, however each is spelt."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from based_jax.model.config import ModelConfig
from based_jax.nn import kinds
from based_jax.nn.settings import Affects, affects

_OF_LAYERS = "layers", "depth", "mixers", "per_layer", "block", "mlp", "norm", "final_norm"
_WITHOUT_WEIGHTS = "none", "identity"


def model_settings(config: ModelConfig) -> dict[str, Any]:
    """The settings outside the parts, with each that is unset worked out."""
    settings = {key: x for key, x in _mathematical(config).items() if key not in _OF_LAYERS}
    del settings["base_width"]  # What it does to a given model is in this, and in the layers.
    settings["logit_scale"] /= config.widening
    return settings | {"mlp_width": config.mlp_width or 2 * config.width}


def part_settings(config: Any, width: int) -> dict[str, Any]:
    """The same for a part's config."""
    settings, part = _mathematical(config), kinds.class_for(config)
    implied = part.implied_settings(config, width) if part.role == "mixer" else {}
    return settings | {key: value for key, value in implied.items() if settings[key] is None}


def differences(config: ModelConfig, other: ModelConfig) -> Iterator[str]:
    """Each setting of `config` that `other` lacks, as in `layer 3 (window) has heads=4`."""
    # A user's part may choose a back end without saying that this changes nothing.
    yield from dict.fromkeys(_differences(config.with_kernels("auto"), other.with_kernels("auto")))


def _differences(config: ModelConfig, other: ModelConfig) -> Iterator[str]:
    widths = config.width, other.width
    wanted = model_settings(other)
    for key, value in model_settings(config).items():
        if value != wanted[key] and not key.startswith("mlp_"):
            yield f"the model has {key}={value}"
    if len(config.layer_names) != len(other.layer_names):
        yield f"the model has {len(config.layer_names)} layers"
    pairs = list(zip(config.layer_names, other.layer_names, strict=False))
    layers = [(config.layer(name), other.layer(theirs)) for name, theirs in pairs]
    for index, (layer, counterpart) in enumerate(layers):
        where = f"layer {index}" if config.per_layer or other.per_layer else "the model"
        for key in "block", "mlp", "norm":
            found = _of_part(getattr(layer, key), getattr(counterpart, key), widths)
            yield from (f"{where} has {key}{difference}" for difference in found)
        if kinds.class_for(layer.mlp).kind not in _WITHOUT_WEIGHTS:
            if layer.mlp_width != counterpart.mlp_width:
                yield f"{where} has mlp_width={layer.mlp_width}"
            if config.mlp_bias != other.mlp_bias:
                yield f"the model has mlp_bias={config.mlp_bias}"
    last, theirs = (kinds.config_of("norm", one.final_norm or one.norm) for one in (config, other))
    yield from (f"the model has final_norm{found}" for found in _of_part(last, theirs, widths))
    for index, (layer, counterpart) in enumerate(layers):
        kind = kinds.class_for(layer.mixer).kind
        for difference in _of_part(layer.mixer, counterpart.mixer, widths):
            if difference.startswith("="):
                yield f"layer {index} is {kind}"
            else:
                yield f"layer {index} ({kind}) has {difference[1:]}"


def _of_part(config: Any, other: Any, widths: tuple[int, int]) -> Iterator[str]:
    """Each is what follows the part's key: `=kind`, or `.setting=value`."""
    part = kinds.class_for(config)
    if part is not kinds.class_for(other):
        yield f"={part.kind}"
        return
    wanted = part_settings(other, widths[1])
    unused = part.unused_settings(config) if part.role == "mixer" else []
    holding = [field.name for field in dataclasses.fields(config) if kinds.role_of(field)]
    for key, value in part_settings(config, widths[0]).items():
        if key in holding and value.keys() == wanted[key].keys():
            for name in value:
                inner = _of_part(value[name], wanted[key][name], widths)
                yield from (f".{key}.{name}{found}" for found in inner)
        elif key not in unused and not _is_same(value, wanted[key]):
            yield f".{key}={list(value) if key in holding else value}"


def _is_same(value: Any, other: Any) -> bool:
    """A foreign format may store a scale as a quotient, and so round it."""
    if isinstance(value, float) and isinstance(other, float):
        return math.isclose(value, other, rel_tol=1e-12)
    return value == other


def _mathematical(config: Any) -> dict[str, Any]:
    fields = [field for field in dataclasses.fields(config) if affects(field) is Affects.MODEL]
    return {field.name: getattr(config, field.name) for field in fields}
