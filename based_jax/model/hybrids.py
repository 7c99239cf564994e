"""Hybrids: the hierarchy paper's layouts, and pretrained Transformers with layers replaced."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from based_jax.mixers import Attention, AttentionConfig, TaylorAttention
from based_jax.mixers.base import mixer_for
from based_jax.model.block import Block
from based_jax.model.language_model import LanguageModel
from based_jax.model.weights import Blueprint, weights_of
from pallas_kernels.errors import UserError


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

    Every weight with the same name and shape is kept, and so are the values of grouped-query
    attention in a Taylor layer, copied to each head of their group. The rest are drawn afresh.
    """
    names, mixers = list(model.config.layer_names), dict(model.config.mixers)
    for index, mixer in replacements.items():
        if index not in range(len(names)):
            raise UserError(f"there is no layer {index}; they run from 0 to {len(names) - 1}")
        name = mixer_for(mixer).kind.rpartition(":")[2]
        names[index] = name if mixers.get(name, mixer) == mixer else f"{name}_{index}"
        mixers[names[index]] = mixer
    used = {name: mixer for name, mixer in mixers.items() if name in names}
    config = dataclasses.replace(model.config, layers=tuple(names), depth=None, mixers=used)

    weights = weights_of(model)
    for index, mixer in replacements.items():
        old, new = model.blocks[index].mixer, Block(config, mixer, rngs=rngs).mixer
        kept = weights_of(old)
        if isinstance(old, Attention) and isinstance(new, TaylorAttention):
            kept["value.kernel"] = _ungrouped(old, kept["value.kernel"])
        for name, fresh in weights_of(new).items():
            fits = name in kept and kept[name].shape == fresh.shape
            weights[f"blocks.{index}.mixer.{name}"] = kept[name] if fits else fresh
    return Blueprint(config).build(weights)


def inherited_settings(old: Any, new_class: type) -> dict[str, Any]:
    """The fields that let a new mixer take over the most of `old`'s weights."""
    if isinstance(old, AttentionConfig) and issubclass(new_class, AttentionConfig):
        shared = [field.name for field in dataclasses.fields(AttentionConfig)]
    else:
        shared = [field.name for field in dataclasses.fields(new_class) if field.name == "heads"]
    return {name: getattr(old, name) for name in shared if hasattr(old, name)}


def _ungrouped(attention: Attention, kernel: jax.Array) -> jax.Array:
    heads = kernel.reshape(len(kernel), attention.kv_heads, -1)
    return heads.repeat(attention.config.heads // attention.kv_heads, axis=1).reshape(
        len(kernel), -1
    )
