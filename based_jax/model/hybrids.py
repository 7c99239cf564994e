"""Hybrids: the hierarchy paper's layouts, and pretrained Transformers with layers replaced."""

import collections
import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from flax import nnx

from based_jax.mixers import Attention
from based_jax.mixers.base import in_place_of, mixer_for, mixer_of_kind
from based_jax.model import stack
from based_jax.model.config import ModelConfig
from based_jax.model.language_model import LanguageModel
from based_jax.model.weights import Blueprint, Weights, weights_of
from based_jax.model.widths import scale_first_weights
from based_jax.nn.settings import default_of
from based_jax.system import terminal
from pallas_kernels.errors import UserError

_GROUPED = {"key.kernel", "key.bias", "value.kernel", "value.bias"}


def hierarchy_layers(
    recurrent_counts: Sequence[int], *, full: str = "attention", recurrent: str = "taylor"
) -> tuple[str, ...]:
    """L full layers, the l-th followed by `recurrent_counts[l]` recurrent ones, for `layers`."""
    if any(count < 0 for count in recurrent_counts):
        raise UserError(f"recurrent_counts must not be negative, as in {list(recurrent_counts)}")
    return tuple(name for count in recurrent_counts for name in (full, *[recurrent] * count))


def replace_mixers(
    model: LanguageModel, replacements: Mapping[int, Any], *, rngs: nnx.Rngs
) -> LanguageModel:
    """A model with other mixers at some layers, given as {layer: the new mixer's config}.

    A setting that the config leaves at its default, such as `kv_heads` or `rotary_base`, is the old
    layer's. In a dict such as `{"kind": "window", "heads": 16}`, every setting stands as given.
    Every weight with the same name and shape is kept. So are the keys and values of grouped-query
    attention, copied to each head of their group, if that gives the new shape. The rest are drawn
    afresh, and a warning names them.
    """
    hybrid, changes = replaced(model, replacements, rngs)
    for change, layers in changes.items():
        terminal.warn(f"in layer {', '.join(layers)}, these weights are {change}.")
    return hybrid


def replaced(
    model: LanguageModel, replacements: Mapping[int, Any], rngs: nnx.Rngs
) -> tuple[LanguageModel, dict[str, list[str]]]:
    """`replace_mixers`, with the layers of each change in place of a warning."""
    config = replaced_config(model.config, replacements)
    weights, changes = weights_of(model), collections.defaultdict(list)
    for index in replacements:
        block = stack.make_block(config, index, rngs)
        old, new = (getattr(one, "mixer", None) for one in (model.blocks[index], block))
        if old is None or new is None:
            raise UserError(f"the block of layer {index} has no attribute `mixer` to replace")
        # A layer that had no mixer had no norm before it either.
        for name, weight in weights_of(block).items():
            weights.setdefault(f"blocks.{index}.{name}", weight)
        scale_first_weights(new, config)
        kept, fresh = weights_of(old), weights_of(new)
        if isinstance(old, Attention):
            kept |= _ungrouped(old, kept, fresh)
        drawn = [n for n in fresh if n not in kept or kept[n].shape != fresh[n].shape]
        for name in fresh:
            weights[f"blocks.{index}.mixer.{name}"] = (fresh if name in drawn else kept)[name]
        for verb, which in ("drawn afresh", drawn), ("dropped", sorted(kept.keys() - fresh.keys())):
            if which:
                changes[f"{verb}: {', '.join(which)}"].append(str(index))
    hybrid = Blueprint(config).build(weights)
    hybrid.origin = copy.copy(model.origin)  # A copy has the tokenizer, and is no run's.
    return hybrid, changes


def replaced_config(model: ModelConfig, replacements: Mapping[int, Any]) -> ModelConfig:
    """Each layer keeps its block, MLP and norms."""
    names, mixers, per_layer = list(model.layer_names), dict(model.mixers), dict(model.per_layer)
    for index, mixer in replacements.items():
        if index not in range(len(names)):
            raise UserError(f"there is no layer {index}; they run from 0 to {len(names) - 1}")
        mixer = _inheriting(mixer, model.mixers[names[index]])
        around = model.per_layer.get(names[index])
        name = mixer_for(mixer).kind.rpartition(":")[2]
        is_free = name not in mixers or (mixers[name], per_layer.get(name)) == (mixer, around)
        names[index] = name = name if is_free else f"{name}_{index}"
        mixers[name] = mixer
        per_layer |= {name: around} if around else {}
    mixers, per_layer = ({n: x for n, x in d.items() if n in names} for d in (mixers, per_layer))
    return dataclasses.replace(
        model, layers=tuple(names), depth=None, mixers=mixers, per_layer=per_layer
    )


def _inheriting(new: Any, old: Any) -> Any:
    if isinstance(new, Mapping):
        given = dict(new)
        mixer = mixer_of_kind(str(given.pop("kind", None)))
        if unknown := given.keys() - {key.name for key in dataclasses.fields(mixer.config_class)}:
            raise UserError(f"the mixer {mixer.kind} has no setting {min(unknown)}")
    else:
        mixer = mixer_for(new)
        keys = [key for key in dataclasses.fields(new) if getattr(new, key.name) != default_of(key)]
        given = {key.name: getattr(new, key.name) for key in keys}
    return mixer.config_class(**in_place_of(old, mixer, given))


def _ungrouped(old: Attention, kept: Weights, fresh: Weights) -> Weights:
    """The keys' and values' weights for every head, where the new mixer has one for each."""
    found = {}
    for name in kept.keys() & fresh.keys() & _GROUPED:
        *rows, _ = kept[name].shape
        heads = kept[name].reshape(*rows, old.kv_heads, -1)
        copies = heads.repeat(old.config.heads // old.kv_heads, axis=-2).reshape(*rows, -1)
        if kept[name].shape != fresh[name].shape == copies.shape:
            found[name] = copies
    return found
