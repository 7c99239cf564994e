"""Our weights for others: safetensors, a config and a tokenizer."""

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy
from etils import epath
from jax.experimental import multihost_utils

from based_jax.checkpoints.files import CheckpointFiles
from based_jax.config.loading import from_fields, to_fields
from based_jax.config.schema import DataConfig
from based_jax.config.yaml_text import to_yaml
from based_jax.data import tokenizers
from based_jax.model.config import ModelConfig
from based_jax.model.language_model import LanguageModel
from based_jax.model.weights import weights_of
from based_jax.system import hosts, storage
from pallas_kernels.errors import UserError

FORMAT, FORMAT_VERSION = "based-jax export", 1
# Stands in the folder while we write, to say that the files there are ours to replace.
UNFINISHED = "export.unfinished"
# A limit of other libraries, which we only hand on to them.
LONGEST = "max_position_embeddings"
# What the model needs to read data as it did in training.
DATA_KEYS = ("length", "isolate_documents", "classes", "text_field", "label_field")


def export(
    model: LanguageModel,
    tokenizer: tokenizers.Tokenizer,
    data: DataConfig,
    output: str | os.PathLike,
    stated_length: int | None = None,
) -> None:
    """Writes a folder that `load` reads."""
    folder = storage.resolve(output)
    fields = to_fields(model.config.with_kernels("auto"))
    reading = {key: value for key, value in to_fields(data).items() if key in DATA_KEYS}
    fine_tuning = {
        "model": fields,
        "data": {"tokenizer": str(folder), **reading},
        "optimizer": {"learning_rate": 1e-4},
        "train": {"steps": 1000, "batch_size": 8, "init_from": str(folder)},
    }
    files = {
        "model.safetensors": safetensors.numpy.save(gathered(model)),
        tokenizers.FILE_NAME: tokenizer.to_json().encode(),
        "finetune.yaml": to_yaml(fine_tuning).encode(),
    }

    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "model": fields,
        "data": reading,
    }
    write_folder(folder, files, manifest | ({LONGEST: stated_length} if stated_length else {}))


def gathered(model: LanguageModel) -> dict[str, np.ndarray]:
    return {name: whole(weight) for name, weight in weights_of(model).items()}


def whole(x: Any) -> np.ndarray:
    """On every host."""
    spread = not getattr(x, "is_fully_addressable", True)
    return np.asarray(multihost_utils.process_allgather(x, True) if spread else x)


def write_folder(folder: epath.Path, files: Mapping[str, bytes], config: dict[str, Any]) -> None:
    """Replaces no file of anyone else's. config.json comes last, so a part is never read."""

    def write() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        begun = (folder / UNFINISHED).exists() and storage.is_manifest(folder / UNFINISHED, FORMAT)
        for name in ("config.json", "run.json", *([] if begun else [*files, UNFINISHED])):
            # Nothing is lost by writing the same bytes again.
            if (folder / name).exists() and (folder / name).read_bytes() != files.get(name):
                raise UserError(f"{folder} already holds {name}; export to a new folder")
        storage.write_manifest(folder / UNFINISHED, FORMAT, FORMAT_VERSION, {})
        for name, content in files.items():
            storage.write_atomically(folder / name, content)
        text = json.dumps(storage.finite(config), indent=2) + "\n"
        storage.write_atomically(folder / "config.json", text)
        (folder / UNFINISHED).unlink()

    hosts.on_first(write)


def read_config(files: CheckpointFiles) -> tuple[ModelConfig, DataConfig]:
    path = files.find("config.json")
    assert path is not None
    manifest = storage.read_manifest(path, FORMAT, FORMAT_VERSION)
    # A stranger's config must not choose what this process imports.
    model = from_fields(ModelConfig, manifest.get("model"), "model.", may_import=not files.on_hub)
    return model, from_fields(DataConfig, manifest.get("data"), "data.")
