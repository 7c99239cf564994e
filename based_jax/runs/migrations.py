"""What earlier releases stored, brought up to date as it is read.

What needs the live data is in `sweeps/ledger.py`, `training/start.py` and `data/store.py`.
"""

import ast
import codecs
import fnmatch
import re
from collections.abc import Collection
from typing import Any

from etils import epath

from based_jax.runs.identity import UNKNOWN_CODE, Fields
from based_jax.system import storage

RUN_FILES = (
    "config.yaml tokenizer.json kernels.json checkpoints damaged metrics.jsonl loss.png tensorboard"
)
_SWEEP = "rows runs rows.jsonl sweep.png xla"
_EXPORT = "model.safetensors tokenizer.json finetune.yaml"
_EVALUATION = "results.txt predictions.jsonl samples.jsonl classes.jsonl needles.jsonl needle.png"
# A file that names its own format, that format, and what is written beside it.
_WRITTEN_BESIDE = (
    ("run.json", "run", f"{RUN_FILES} xla wandb trial.json"),
    ("linearization.json", "linearization", f"{_EXPORT} fit distill xla"),
    ("rows.jsonl", "sweep row", _SWEEP),
    ("config.json", "export", _EXPORT),
    ("export.unfinished", "export", f"{_EXPORT} *.bin *_config.json *_map.json *.jinja"),
    ("results.json", "evaluation", _EVALUATION),
    ("results.json", "results", "*.png table?.md splits.bed"),
)
# What each mixer computed before it had these keys.
_EARLIER: dict[str, Fields] = {
    "TaylorConfig": {"decay_step": 1.0},
    "JoinedConfig": {"subtract_mean": False},
}
_SIGNED_PLOT = b"tEXtSoftware\0based-jax"


def run(manifest: Fields, config: Fields, folder: epath.Path) -> Fields:
    """A run.json of version 1, which left its config to config.yaml, at version 2."""
    if not isinstance(contents := manifest.get("fingerprints"), dict):
        return manifest  # It is damaged, which its reader says.
    config = _unedited(config, manifest.get("settings", {}))
    if (folder / "trial.json").exists():
        trial = storage.read_manifest(folder / "trial.json", "based-jax sweep trial", 1)
        contents = _sweep_contents(trial.get("contents", {}), config) | contents
    # Their digests were of traced programs, which no later JAX can be relied on to repeat.
    own = manifest.get("own", {})
    for name in "optimizer", "objective":
        contents[name] = UNKNOWN_CODE if name in own else ""
    # Only the first weights' own files can still tell what they said.
    said = (config.get("train") or {}).get("init_from")
    return _record(config, contents) | {"history": [], "kept": [], "said": said, "first_version": 1}


def export(manifest: Fields) -> Fields:
    """An export's config.json at version 2."""
    manifest = manifest | {"model": model(manifest.get("model"))}
    if manifest["format_version"] > 1:
        return manifest
    longest = {key: manifest[key] for key in manifest.keys() & {"max_position_embeddings"}}
    data = manifest.get("data")
    if isinstance(data, dict) and data.get("classes"):  # It was trained with no start token.
        data = data | {"start_token": False}
    return manifest | {"data": data, "said": {"config": longest} if longest else None}


def model(fields: Any) -> Any:
    """A stored model's section, whose mixers compute what they did when it was trained."""
    if not isinstance(fields, dict) or not isinstance(mixers := fields.get("mixers"), dict):
        return fields
    kept = {n: _EARLIER[owner] | m for n, m in mixers.items() if (owner := _changed_since(m))}
    return fields | {"mixers": mixers | kept}


def _changed_since(mixer: Any) -> str | None:
    """Its name in `_EARLIER`, if it is there."""
    if isinstance(mixer, dict) and "decay_exponent" in mixer and mixer.get("decay"):
        return "TaylorConfig"
    if isinstance(mixer, dict) and mixer.get("kind") == "joined":
        return "JoinedConfig"
    return None


def row(stored: Fields) -> Fields:
    """A sweep's row at version 2."""
    if stored["format_version"] > 1:
        return stored
    config = stored["config"]
    contents = _sweep_contents(stored.get("contents", {}), config)
    contents = (stored.get("fingerprints") or {}) | contents
    for split in "validation", "test":  # The first release kept only how long they were.
        if split not in contents and "tokens" in (stored[split] or {}):
            contents[f"{split} tokens"] = stored[split]["tokens"]
    return stored | _record(config, contents) | {"format_version": 2}


def linearization(notes: Fields) -> Fields:
    """A linearization.json at version 2."""
    if notes["format_version"] > 1:
        return notes
    config = notes.pop("recipe", None) or {}
    sources = notes.pop("sources", {})
    contents = {
        "teacher": sources.get("weights"),
        "tokenizer": sources.get("tokenizer"),
        "teacher's dtype": sources.get("dtype"),
        "data": sources.get("data") or "",
    }
    then = {"strict_data": False, **_EARLIER["JoinedConfig"]}
    record = {"config": config | then, "defaults": {"Recipe": then}}
    return notes | record | {"contents": contents}


def are_sound_unsealed_notes(notes: Fields) -> bool:
    """The first release did not seal a checkpoint's notes, but they hold its peak rate twice."""
    if notes.keys() != {"schedule", "checksums"}:
        return False
    schedule = notes["schedule"]
    return schedule["start"] != schedule["warmup"] or schedule["start_rate"] == schedule["peak"]


def unmarked_results(folder: epath.Path, names: Collection[str]) -> set[str]:
    """Which of a folder's `names` we wrote, for one that has no marker or was copied without it."""
    patterns = []
    for name, kind, others in _WRITTEN_BESIDE:
        if name in names and declares(folder / name, kind):
            patterns += [name, *others.split()]
    # A sweep has these before it has a rows.jsonl, and a cluster's run before its run.json.
    if "rows" in names and any(declares(row, "sweep row") for row in _inside(folder / "rows")[:2]):
        patterns += ["rows", "runs", "xla"]
    if "xla" in names and any(path.name.endswith("-cache") for path in _inside(folder / "xla")):
        patterns.append("xla")
    note = _head(folder / "results.txt") if "results.txt" in names else b""
    if unfinished := re.fullmatch(rb"Unfinished\.\n((\w+\.jsonl\n)*)", note):
        patterns += ["results.txt", *unfinished[1].decode().split()]
    return {name for pattern in patterns for name in fnmatch.filter(names, pattern)}


def is_signed_plot(path: epath.Path) -> bool:
    """Whether the second release drew it, which left its name in each plot and no marker."""
    return path.suffix == ".png" and _SIGNED_PLOT in _head(path)


def _record(config: Fields, contents: Fields) -> Fields:
    """Version 1 stored no defaults, so each that has changed since is listed here."""
    train = config.get("train") or {}
    data = config.get("data") or {}
    mixers = (config.get("model") or {}).get("mixers") or {}
    # Each of these switches lets through what is now refused.
    train_defaults = {}
    if any(":" in str(mixer.get("kind")) for mixer in mixers.values()):
        train_defaults["require_causal"] = False
        train_defaults["update_variables"] = False
    if train.get("init_from") or train.get("branch_from") or config.get("lora"):
        train_defaults["strict_init"] = False
    data_defaults = {"strict": False} if data.get("train") or data.get("eval") else {}
    if not config.get("task"):
        data_defaults["start_token"] = False
    defaults: Fields = {"TrainConfig": train_defaults, "DataConfig": data_defaults}
    for owner in filter(None, map(_changed_since, mixers.values())):
        config = config | {"model": model(config["model"])}
        defaults[owner] = dict(_EARLIER[owner])
    return {
        "config": config | {"train": train_defaults | train, "data": data_defaults | data},
        "defaults": defaults,
        "contents": contents,
    }


def _sweep_contents(contents: Fields, config: Fields) -> Fields:
    """Its `code` was a digest of source files. A sweep now scores such a row's run again."""
    weights = "parent run" if config["train"].get("branch_from") else "first weights"
    renamed = {"weights": weights, "teacher": "teacher's files"}
    return {renamed.get(name, name): value for name, value in contents.items() if name != "code"}


def _unedited(config: Fields, settings: dict[str, str], prefix: str = "") -> Fields:
    """`config` as it was begun. `settings` holds each key that may not change, as text."""
    begun = {}
    for name, value in config.items():
        text = settings.get(f"{prefix}{name}", str(value))
        if isinstance(value, dict):
            begun[name] = _unedited(value, settings, f"{prefix}{name}.")
        elif text == str(value) or name == "kind":
            begun[name] = value
        else:
            begun[name] = _literal(text)
    return begun


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def declares(path: epath.Path, kind: str) -> bool:
    return bool(re.match(rb'\{\s*"format":\s*"based-jax %s"' % kind.encode(), _head(path)))


def _head(path: epath.Path) -> bytes:
    if path.is_dir() or not path.exists():
        return b""
    with path.open("rb") as file:
        return file.read(256).removeprefix(codecs.BOM_UTF8)  # type: ignore[return-value]


def _inside(folder: epath.Path) -> list[epath.Path]:
    return storage.children(folder) if folder.is_dir() else []
