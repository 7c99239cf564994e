"""A model as `transformers`, or the BASED authors' code, loads it."""

import os
from typing import Any

import numpy as np
import safetensors.numpy

from based_jax.checkpoints import export
from based_jax.checkpoints.export import LONGEST
from based_jax.checkpoints.formats import catalogue
from based_jax.checkpoints.formats.family import Family
from based_jax.checkpoints.loading import Stored, stated_length
from based_jax.checkpoints.torch_writer import torch_archive
from based_jax.data.tokenizer_export import token_ids, tokenizer_files
from based_jax.data.tokenizers import Tokenizer
from based_jax.model.weights import Blueprint
from based_jax.system import storage


def export_foreign(
    stored: Stored,
    tokenizer: Tokenizer | None,
    output: str | os.PathLike,
    family: Family,
    fields: dict[str, Any],
) -> None:
    """`fields` are the family's settings for this model."""
    config = family.as_written(stored.model.config)
    blueprint = Blueprint(config)
    weights = {
        name: _padded(weight, blueprint.shapes[name].shape)
        for name, weight in export.gathered(stored.model).items()
    }
    tensors = family.weights.write(weights, blueprint) | dict(family.constants(config))
    files = {"model.safetensors": safetensors.numpy.save(tensors, {"format": "pt"})}
    if family in catalogue.BY_FORMAT["authors"]:
        files["pytorch_model.bin"] = torch_archive(tensors)  # Their code reads no other.
    else:
        fields = fields | {"dtype": "float32"} | token_ids(tokenizer)
        fields |= {LONGEST: _longest(stored, fields)} if "rope_parameters" in fields else {}
    if tokenizer is not None:
        files |= tokenizer_files(tokenizer)
    export.write_folder(storage.resolve(output), files, fields)


def _padded(weight: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    ends = [(0, wanted - size) for wanted, size in zip(shape, weight.shape, strict=True)]
    return weight if weight.shape == shape else np.pad(weight, ends)


def _longest(stored: Stored, fields: dict[str, Any]) -> int:
    """Servers refuse longer texts. We have no such limit, so the source's own is handed on."""
    rope = fields["rope_parameters"]
    length = int(rope.get("factor", 0) * rope.get(f"original_{LONGEST}", 0))
    return max(stored.data.length, stated_length(stored) or length)
