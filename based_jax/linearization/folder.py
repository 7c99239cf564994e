"""A linearisation's folder: what it was begun with, and what it has measured so far."""

import os
from typing import Any

from based_jax import tokenizers
from based_jax.nn.settings import Affects
from based_jax.runs import migrations
from based_jax.runs.identity import Record, Work
from based_jax.runs.workdir import Workdir
from based_jax.system import hosts, storage
from based_jax.system.locking import LOCK_FILE
from pallas_kernels.errors import UserError

FORMAT, FORMAT_VERSION = "based-jax linearization", 2
MANIFEST = "linearization.json"


class Folder(Workdir):
    """Every host makes each call."""

    def __init__(self, path: str | os.PathLike) -> None:
        super().__init__(path)
        self.notes = hosts.together(self._read)

    def record(self) -> Record | None:
        return Record(self.notes) if self.notes else None

    def begin(self, work: Work, tokenizer: tokenizers.Tokenizer, teacher_step: int | None) -> None:
        """Raises unless the folder is new, or holds the same work. Call it under the lock."""
        self.notes = hosts.together(self._read)
        if record := self.record():
            changes = list(record.other_settings(work, Affects.SCORES))
            changes += [record.difference(work, name) for name in record.other_contents(work)]
            if changes:
                raise UserError(
                    f"cannot resume {self.path}: {changes[0]}; undo the change, or use a new "
                    "--workdir"
                )
        else:
            taken = hosts.from_first(self._taken)
            if taken:
                raise UserError(f"{self.path} already holds {taken[0]}; use a new --workdir")
            self.note(**work.record(), teacher_step=teacher_step)
        file = self.path / tokenizers.FILE_NAME
        hosts.on_first(lambda: storage.write_atomically(file, tokenizer.to_json()))

    def note(self, **notes: Any) -> None:
        self.notes |= notes
        path = self.path / MANIFEST
        hosts.on_first(lambda: storage.write_manifest(path, FORMAT, FORMAT_VERSION, self.notes))

    def _taken(self) -> list[str]:
        """It is to become a checkpoint, so it may hold nothing else."""
        names = {path.name for path in storage.children(self.path)} - {LOCK_FILE, "xla"}
        return sorted(name for name in names if not name.endswith(storage.PARTIAL_SUFFIX))

    def _read(self) -> dict[str, Any]:
        if not (self.path / MANIFEST).exists():
            return {}
        notes = storage.read_manifest(self.path / MANIFEST, FORMAT, FORMAT_VERSION)
        notes = migrations.linearization(notes)
        if not notes.keys() >= {"config", "defaults", "contents"}:
            raise UserError(f"{self.path / MANIFEST} has lost part of its record; restore it")
        return {key: value for key, value in notes.items() if not key.startswith("format")}
