"""Tells our results from a user's files, so that we neither train on ours nor replace theirs."""

import codecs
import fnmatch
import re
from collections.abc import Iterable

from etils import epath

from based_jax.system import runtime, storage
from pallas_kernels.errors import UserError

RUN = "config.yaml tokenizer.json checkpoints damaged metrics.jsonl loss.png tensorboard"
_SWEEP = "rows runs rows.jsonl sweep.png xla"
_EXPORT = "model.safetensors tokenizer.json finetune.yaml"
_EVALUATION = "results.txt predictions.jsonl samples.jsonl classes.jsonl needles.jsonl needle.png"
# A file that names its own format, that format, and what is written beside it.
_WRITTEN = (
    ("run.json", "run", f"{RUN} xla wandb"),
    ("linearization.json", "linearization", f"{_EXPORT} fit distill xla"),
    ("trial.json", "sweep trial", ""),
    ("rows.jsonl", "sweep row", _SWEEP),
    ("config.json", "export", _EXPORT),
    ("export.unfinished", "export", _EXPORT),
    ("results.json", "evaluation", _EVALUATION),
    ("results.json", "results", "*.png table?.md splits.bed"),
)


def declares(path: epath.Path, kind: str) -> bool:
    """Whether the file opens as each manifest and row of that kind does."""
    return bool(re.match(rb'\{\s*"format":\s*"based-jax %s"' % kind.encode(), _head(path)))


def check_replaceable(path: epath.Path, kind: str) -> None:
    if path.exists() and not declares(path, kind):
        raise _in_the_way(path)


def check_plot_replaceable(path: epath.Path) -> None:
    if not path.exists() or b"tEXtSoftware\0based-jax" in (head := _head(path)):
        return
    # The first release left matplotlib's name on its plots, and wrote one of these beside them.
    rows, results = path.parent / "rows.jsonl", path.parent / "results.json"
    if declares(rows, "sweep row"):
        earlier = not all(b'"contents":' in row for row in rows.read_bytes().splitlines())
    else:
        earlier = declares(results, "results")
    if not (earlier and b"tEXtSoftware\0Matplotlib" in head):
        raise _in_the_way(path)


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


def _head(path: epath.Path) -> bytes:
    if path.is_dir() or not path.exists():
        return b""
    with path.open("rb") as file:
        return file.read(256).removeprefix(codecs.BOM_UTF8)  # type: ignore[return-value]


def _in_the_way(path: epath.Path) -> UserError:
    return UserError(
        f"{path} is not ours, and would be replaced; move it, or use another --workdir"
    )


def _inside(folder: epath.Path, name: str, names: set[str], ending: str) -> list[epath.Path]:
    if name not in names or not (folder / name).is_dir():
        return []
    return [path for path in storage.children(folder / name) if path.name.endswith(ending)]
