"""The folder of an evaluation's results."""

import json
import re
from typing import Any

from based_jax.system import storage
from based_jax.system.tables import readable
from pallas_kernels.errors import UserError

FORMAT, FORMAT_VERSION = "based-jax evaluation", 1
Result = dict[str, Any]
# What results.txt says while we work, above the names of the files that are ours to replace.
UNFINISHED = "Unfinished."


def claim(output: str, names: list[str]) -> None:
    """Before the work, so that none is lost to a folder that cannot be written."""
    folder = storage.resolve(output)
    if (folder / "results.json").exists():
        raise UserError(f"{output} already holds results; give a new --output")
    note = folder / "results.txt"
    lines = note.read_bytes().decode(errors="replace").splitlines() if note.exists() else []
    ours = ["results.txt", *lines[1:]] if lines[:1] == [UNFINISHED] else []
    ours = ours if all(re.fullmatch(r"\w+\.jsonl", line) for line in lines[1:]) else []
    for name in "results.txt", *names:
        if name not in ours and (folder / name).exists():
            raise UserError(f"{output} already holds {name}; give a new --output")
    folder.mkdir(parents=True, exist_ok=True)
    storage.write_atomically(note, "".join(f"{line}\n" for line in (UNFINISHED, *names)))


def save(output: str, result: Result, predictions: dict[str, list]) -> None:
    folder = storage.resolve(output)
    for name, rows in predictions.items():
        lines = (json.dumps(storage.finite(row), default=str) + "\n" for row in rows)
        storage.write_atomically(folder / f"{name}.jsonl", "".join(lines))
    storage.write_manifest(folder / "results.json", FORMAT, FORMAT_VERSION, result)
    storage.write_atomically(folder / "results.txt", readable(result) + "\n")
