"""Tells our own results from data, so that they may lie in the folder that the data is in."""

import fnmatch
import re
from collections.abc import Iterable

from etils import epath

from based_jax import runtime, storage

_RUN = "config.yaml tokenizer.json checkpoints damaged metrics.jsonl loss.png tensorboard xla"
_SWEEP = "rows runs rows.jsonl sweep.png xla"
_EXPORT = "model.safetensors tokenizer.json finetune.yaml"
_EVALUATION = "results.txt predictions.jsonl samples.jsonl classes.jsonl"
# A file that names its own format, that format, and what is written beside it.
_WRITTEN = (
    ("run.json", "run", _RUN),
    ("trial.json", "sweep trial", ""),
    ("rows.jsonl", "sweep row", _SWEEP),
    ("config.json", "export", _EXPORT),
    ("export.unfinished", "export", _EXPORT),
    ("results.json", "evaluation", _EVALUATION),
    ("results.json", "results", "*.png table?.md splits.bed"),
)


def declares(path: epath.Path, kind: str) -> bool:
    """Whether the file opens as each manifest and row of that kind does. Reads only its head."""
    if path.is_dir():
        return False
    with path.open("rb") as file:
        head = file.read(80)
    return bool(re.match(rb'\{\s*"format":\s*"based-jax %s"' % kind.encode(), head))  # type: ignore[call-overload]


def results_in(folder: epath.Path, names: Iterable[str]) -> set[str]:
    """Which of a folder's `names` we wrote, token stores aside."""
    names = set(names)
    patterns = [
        pattern
        for name, kind, others in _WRITTEN
        if name in names and declares(folder / name, kind)
        for pattern in (name, *others.split())
    ]
    # A sweep has these before it has a rows.jsonl, and a cluster's run before its run.json.
    if any(declares(row, "sweep row") for row in _inside(folder, "rows", names, ".json")[:1]):
        patterns += _SWEEP.split()
    if _inside(folder, "xla", names, "-cache"):
        patterns.append("xla")
    cache = runtime.cache_folder()
    if str(folder) == str(cache.parent):
        patterns.append(cache.name)
    patterns.append(f"*{storage.PARTIAL_SUFFIX}")
    return {name for pattern in patterns for name in fnmatch.filter(names, pattern)}


def _inside(folder: epath.Path, name: str, names: set[str], ending: str) -> list[epath.Path]:
    if name not in names or not (folder / name).is_dir():
        return []
    return [path for path in storage.children(folder / name) if path.name.endswith(ending)]
