"""A run's folder: what it holds, and whether a command may continue it."""

import fnmatch
import os
import sys
from collections.abc import Iterator
from typing import Any

from based_jax import storage
from based_jax.config import yaml_text
from based_jax.config.loading import from_fields, to_fields
from based_jax.config.schema import Config
from based_jax.data import tokenizers
from based_jax.run.checkpoints import saved_steps
from pallas_kernels.errors import UserError

FORMAT, FORMAT_VERSION = "based-jax run", 1
MANIFEST = "run.json"

# What may change between sittings. Paths may too: their contents' fingerprints are compared.
FREE_KEYS = (
    "mesh.*",
    "model.mixers.*.implementation",
    "model.mixers.*.interpret",
    "data.train",
    "data.eval",
    "data.test",
    "examples.test*",
    "data.tokenizer",
    "train.steps",
    "train.microbatches",
    "train.remat",
    "train.*_every",
    "train.eval_tokens",
    "train.stop_accuracy",
    "train.keep_checkpoints",
    "train.max_failures",
    "train.peak_teraflops",
    "train.init_from",
)


class RunFolder:
    """run.json, config.yaml, tokenizer.json, checkpoints/ and the metrics."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = storage.resolve(path)
        self.checkpoints = self.path / "checkpoints"

    def exists(self) -> bool:
        return (self.path / MANIFEST).exists()

    def read_config(self) -> Config:
        storage.read_manifest(self.path / MANIFEST, FORMAT, FORMAT_VERSION)
        path = self.path / "config.yaml"
        if not path.exists():
            raise UserError(f"the run lacks {path}; restore it")
        return from_fields(Config, yaml_text.parse_yaml(path.read_bytes(), path))

    def check_continues(self, config: Config, fingerprints: dict[str, str]) -> None:
        """Raises unless training here would continue the same run, or overwrite nothing."""
        if not self.exists():
            names = ("config.yaml", tokenizers.FILE_NAME, "metrics.jsonl", "checkpoints")
            taken = [name for name in names if (self.path / name).exists()]
            if taken:
                raise UserError(f"{self.path} is not a run, but holds {taken[0]}; use a new folder")
        if not saved_steps(self.checkpoints):
            return
        before, now = (dict(_flatten(to_fields(c))) for c in (self.read_config(), config))
        differences = [
            f"{key} was {before.get(key)} and is now {now.get(key)}"
            for key in sorted(before.keys() | now.keys())
            if before.get(key) != now.get(key)
            and not any(fnmatch.fnmatch(key, pattern) for pattern in FREE_KEYS)
        ]
        stored = storage.read_json(self.path / MANIFEST).get("fingerprints")
        if not isinstance(stored, dict):
            raise UserError(f"{self.path / MANIFEST} has lost its fingerprints; restore it")
        origin = {"tokenizer": before["data.tokenizer"], "data": before["data.train"] or "built in"}
        differences += [
            f"its {name} ({origin[name]}) had other contents"
            for name, fingerprint in fingerprints.items()
            if stored.get(name) != fingerprint
        ]
        if differences:
            raise UserError(
                f"cannot resume {self.path}: {', '.join(differences[:3])}; "
                "undo the change, or use a new --workdir"
            )
        if now["train.init_from"] != before["train.init_from"]:
            print("WARNING: the run has begun, so train.init_from is not read.", file=sys.stderr)

    def record(
        self, config: Config, tokenizer: tokenizers.Tokenizer, fingerprints: dict[str, str]
    ) -> None:
        manifest = {"fingerprints": fingerprints}
        storage.write_manifest(self.path / MANIFEST, FORMAT, FORMAT_VERSION, manifest)
        fields = to_fields(config)
        for split in "train", "eval", "test":  # In full, so that they hold from any directory.
            fields["data"][split] = [str(storage.resolve(p)) for p in fields["data"][split]]
        storage.write_atomically(self.path / "config.yaml", yaml_text.to_yaml(fields))
        storage.write_atomically(self.path / tokenizers.FILE_NAME, tokenizer.to_json())


def _flatten(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
