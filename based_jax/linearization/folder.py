"""A linearisation's folder: what it was begun with, and what it has measured so far."""

import dataclasses
import os
from typing import Any

from based_jax.config.loading import from_fields, to_fields
from based_jax.data import tokenizers
from based_jax.linearization.recipe import Recipe
from based_jax.system import hosts, locking, storage
from pallas_kernels.errors import UserError

FORMAT, FORMAT_VERSION, MANIFEST = "based-jax linearization", 1, "linearization.json"
# These change no result.
_FREE = ("mesh", "report", "microbatches", "remat", "checkpoint_every")


class Folder:
    """Every host makes each call."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = storage.resolve(path)
        self.notes: dict[str, Any] = {}

    def batch_size(self) -> int | None:
        """That with which the work here was begun, if it was."""
        if not (self.path / MANIFEST).exists():
            return None
        notes = storage.read_manifest(self.path / MANIFEST, FORMAT, FORMAT_VERSION)
        return from_fields(Recipe, notes.get("recipe")).batch_size

    def begin(
        self, recipe: Recipe, sources: dict[str, Any], tokenizer: tokenizers.Tokenizer
    ) -> None:
        """Raises unless the folder is empty, or holds the same work. `sources` are fingerprints."""
        self.notes = hosts.together(lambda: self._stored(recipe, sources))
        self.note(recipe=to_fields(recipe), sources=sources)
        file = self.path / tokenizers.FILE_NAME
        hosts.on_first(lambda: storage.write_atomically(file, tokenizer.to_json()))

    def note(self, **notes: Any) -> None:
        self.notes |= notes
        hosts.on_first(
            lambda: storage.write_manifest(self.path / MANIFEST, FORMAT, FORMAT_VERSION, self.notes)
        )

    def _stored(self, recipe: Recipe, sources: dict[str, Any]) -> dict[str, Any]:
        names = {path.name for path in storage.children(self.path)} - {locking.LOCK_FILE, "xla"}
        if MANIFEST not in names:
            if others := [name for name in names if not name.endswith(storage.PARTIAL_SUFFIX)]:
                raise UserError(f"{self.path} already holds {min(others)}; use a new --workdir")
            return {}
        notes = storage.read_manifest(self.path / MANIFEST, FORMAT, FORMAT_VERSION)
        before = from_fields(Recipe, notes.get("recipe"))
        keys = (field.name for field in dataclasses.fields(Recipe) if field.name not in _FREE)
        changes = [
            f"{k}={getattr(before, k)}" for k in keys if getattr(before, k) != getattr(recipe, k)
        ]
        changes += [f"other {k}" for k in sources if notes.get("sources", {}).get(k) != sources[k]]
        if changes:
            raise UserError(
                f"{self.path} was begun with {changes[0]}; undo the change, or use a new --workdir"
            )
        return notes
