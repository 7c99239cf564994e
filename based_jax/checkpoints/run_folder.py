"""A run's folder: what it holds, and whether a command may continue it."""

import fnmatch
import os
from collections.abc import Iterable, Iterator
from typing import Any

from based_jax.checkpoints.restoring import saved_steps
from based_jax.config import yaml_text
from based_jax.config.loading import from_fields, to_fields
from based_jax.config.schema import Config
from based_jax.data import own_files, tokenizers
from based_jax.system import storage, terminal
from pallas_kernels.errors import UserError

FORMAT, FORMAT_VERSION = "based-jax run", 1
MANIFEST = "run.json"
CONTENTS = own_files.RUN.split()
Own = dict[str, list[str]]
"""For a user's own optimiser, objective or mixer: what its digest depends on, and the digest."""

# What may change between sittings. Paths may too: their contents' fingerprints are compared.
FREE_KEYS = (
    "mesh.*",
    "model.mixers.*.implementation",
    "model.mixers.*.interpret",
    "model.mixers.*.precise",
    "data.train",
    "data.eval",
    "data.test",
    "data.format",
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
    "train.branch_from",
    "train.require_causal",
    "train.wandb_project",
    "distill.teacher",
)


class RunFolder:
    """run.json, config.yaml, tokenizer.json, checkpoints/ and the metrics."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = storage.resolve(path)
        self.checkpoints = self.path / "checkpoints"

    def read_config(self) -> Config:
        """config.yaml, in which only the keys that may change between sittings may be edited."""
        manifest = storage.read_manifest(self.path / MANIFEST, FORMAT, FORMAT_VERSION)
        path = self.path / "config.yaml"
        try:
            config = from_fields(Config, yaml_text.parse_yaml(path.read_bytes(), path))
        except FileNotFoundError:
            raise UserError(f"the run lacks {path}; restore it") from None
        # Plain values, and only the keys of both: a mixer of the user's may have moved or grown.
        begun, now = manifest.get("settings", {}), _settings(config)
        keys = [key for key in begun if key in now and not key.endswith(".kind")]
        if edits := _differences(begun, now, keys):
            raise UserError(
                f"{path} was edited: {', '.join(edits[:3])}; undo that, and to train with the "
                "change, use a new --workdir"
            )
        return config

    def check_continues(self, config: Config, fingerprints: dict[str, str], own: Own) -> None:
        """Raises unless training here would continue the same run, or overwrite nothing."""
        present = {path.name for path in storage.children(self.path)}
        if MANIFEST not in present:
            if taken := present.intersection(CONTENTS):
                raise UserError(
                    f"{self.path} is not a run, but holds {min(taken)}; use a new folder"
                )
            return
        if not storage.is_manifest(self.path / MANIFEST, FORMAT):
            raise UserError(
                f"{self.path / MANIFEST} is not a run's, or is damaged; use a new folder"
            )
        manifest = storage.read_manifest(self.path / MANIFEST, FORMAT, FORMAT_VERSION)
        if not saved_steps(self.checkpoints):
            return
        before, stored = self.read_config(), manifest.get("fingerprints")
        if not isinstance(stored, dict):
            raise UserError(f"{self.path / MANIFEST} has lost its fingerprints; restore it")
        origin = {"tokenizer": before.data.tokenizer, "data": list(before.data.train) or "built in"}
        origin["teacher"] = before.distill.teacher if before.distill else "none"
        old, new = _settings(before), _settings(config)
        differences = _differences(old, new, sorted(old.keys() | new.keys())) + [
            f"its {name} ({origin[name]}) had other contents"
            for name, fingerprint in fingerprints.items()
            if stored.get(name) != fingerprint
        ]
        if differences:
            raise UserError(
                f"cannot resume {self.path}: {', '.join(differences[:3])}; "
                "undo the change, or use a new --workdir"
            )
        for key in "init_from", "branch_from":
            if getattr(config.train, key) != getattr(before.train, key):
                terminal.warn(f"the run has begun, so train.{key} is not read.")
        self._check_own(manifest.get("own", {}), own)

    def _check_own(self, then: Own, now: Own) -> None:
        for name in sorted(then.keys() | now.keys()):
            if name not in now or name not in then:
                if name == "mixer":  # A run of the first release has no digest of it.
                    continue
                was = "was" if name in then else "was not"
                raise UserError(
                    f"cannot resume {self.path}: it {was} begun from Python with an {name} of your "
                    "own; call `train` as it was called then, or use a new folder"
                )
            (versions, digest), (versions_now, digest_now) = then[name], now[name]
            if versions == versions_now and digest != digest_now:
                terminal.warn(
                    f"the {name} is not the one that trained {self.path} so far; "
                    "to compare the two, use a new folder."
                )

    def has_own(self, name: str) -> bool:
        return name in storage.read_json(self.path / MANIFEST).get("own", {})

    def record(
        self,
        config: Config,
        tokenizer: tokenizers.Tokenizer,
        fingerprints: dict[str, str],
        own: Own,
    ) -> None:
        fields = to_fields(config)
        for split in "train", "eval", "test":  # In full, so that they hold from any directory.
            fields["data"][split] = [str(storage.resolve(p)) for p in fields["data"][split]]
        manifest = {"fingerprints": fingerprints, "settings": _settings(config), "own": own}
        if config.distill is not None and storage.resolve(config.distill.teacher).exists():
            fields["distill"]["teacher"] = str(storage.resolve(config.distill.teacher))
        storage.write_manifest(self.path / MANIFEST, FORMAT, FORMAT_VERSION, manifest)
        storage.write_atomically(self.path / "config.yaml", yaml_text.to_yaml(fields))
        storage.write_atomically(self.path / tokenizers.FILE_NAME, tokenizer.to_json())


def _settings(config: Config) -> dict[str, str]:
    """The keys that may not change, each with its value as text, which JSON keeps as it is."""
    fields = to_fields(from_fields(Config, to_fields(config)))  # So that 0 and 0.0 are one value.
    return {
        key: str(value)
        for key, value in _flatten(fields)
        if not any(fnmatch.fnmatch(key, pattern) for pattern in FREE_KEYS)
    }


def _differences(old: dict[str, str], new: dict[str, str], keys: Iterable[str]) -> list[str]:
    changed = (key for key in keys if old.get(key) != new.get(key))
    return [f"{key} was {old.get(key)} and is now {new.get(key)}" for key in changed]


def _flatten(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
