"""Finds the row, or the unfinished folder, of a run that is the same but for its spelling."""

import collections
import dataclasses
import functools
import os
import re
from collections.abc import Sequence
from typing import Any

from etils import epath

from based_jax.checkpoints.restoring import saved_steps
from based_jax.checkpoints.run_folder import MANIFEST, RunFolder
from based_jax.config.loading import from_fields, to_fields
from based_jax.config.schema import Config, TrainConfig
from based_jax.data import tokenizers
from based_jax.data.protocol import TrainingData
from based_jax.data.training_data import open_data
from based_jax.sweeps import contents
from based_jax.sweeps.contents import Contents
from based_jax.sweeps.identity import counted_kind, run_id
from based_jax.sweeps.rows import Row, RowFolder
from based_jax.system import hosts, storage, terminal
from pallas_kernels.errors import UserError

TRIAL, TRIAL_FORMAT, TRIAL_VERSION = "trial.json", "based-jax sweep trial", 1
# These change no result. `eval_every` is one of them unless a run can stop early.
IDLE_KEYS = (
    *("log_every", "eval_every", "checkpoint_every", "keep_checkpoints"),
    *("peak_teraflops", "microbatches", "remat", "require_causal", "wandb_project"),
)
HELD_OUT = ("validation", "test")


class Ledger:
    """What a sweep's folder already holds.

    A record is a row, or a run folder's `trial.json`: a config and the `contents` that it named.
    """

    def __init__(self, workdir: epath.Path, points: Sequence[Config]) -> None:
        self._workdir, self._folder = workdir, RowFolder(workdir / "rows")
        # Whoever varies an idle key or the kernels wants to compare their speed.
        self._idle = [k for k in IDLE_KEYS if len({getattr(c.train, k) for c in points}) == 1]
        models = [to_fields(config.model) for config in points]
        plain = [to_fields(config.model.with_kernels("auto")) for config in points]
        self._kernels_idle = len(set(map(repr, models))) == len(set(map(repr, plain)))
        self._texts: dict[Any, Contents] = {}
        self._codes: dict[str, str | None] = {}
        self._weights = functools.cache(contents.of_weights)
        self._tokenizer = functools.cache(tokenizers.open_tokenizer)
        self._as_begun = functools.cache(self._find_first_tokenizer)
        self.read()

    def read(self) -> None:
        """Takes in the rows that other machines have added too."""
        self._rows: dict[str, dict[str, Row]] = collections.defaultdict(dict)
        for name, row in self._folder.read().items():
            self._rows[self._kind(from_fields(Config, row["config"]))][name] = row

    def add(self, config: Config, row: Row) -> None:
        hosts.on_first(lambda: self._folder.write(run_id(config), row))
        self._rows[self._kind(config)][run_id(config)] = row

    def row(self, config: Config) -> Row | None:
        """Raises if there is one, but what it was made from has been edited since."""
        rows = self._rows[self._kind(config)]
        if not rows:
            return None
        exact = rows.get(run_id(config))
        compared = [(self._edits(config, r), r) for r in ([exact] if exact else rows.values())]
        if same := next((row for edits, row in compared if edits == []), None):
            if "contents" not in same and (config.task is None or self._code(config)):
                terminal.warn_once(
                    "some rows are from a release that kept no fingerprint of held-out data or "
                    "of your own mixers, so an edit to those may go unseen."
                )
            return same
        if edits := next((edits for edits, _ in compared if edits), None):
            raise self._refusal(config, edits)
        return None

    def contents(self, config: Config, data: TrainingData | None = None) -> Contents:
        """As they were first seen. Raises if `data`, which was opened since, has changed."""
        key = dataclasses.replace(config.data, seed=0), config.train.eval_tokens
        text: Contents = {}
        if config.task is None:
            if key not in self._texts:
                self._texts[key] = contents.of_text(data or self.open_data(config))
            text = self._texts[key]
            seen = contents.of_text(data) if data else text
            if edits := [name for name in seen if seen[name] != text[name]]:
                raise self._refusal(config, edits)
        train, distill = config.train, config.distill
        weights = self._weights(train.branch_from or train.init_from, train.branch_step)
        teacher = {"teacher": self._weights(distill.teacher)} if distill else {}
        return text | teacher | {"weights": weights, "code": self._code(config)}

    def open_data(self, config: Config) -> TrainingData:
        """With documents that end as they did when the sweep began."""
        if config.task is not None:
            return open_data(config)
        data = dataclasses.replace(config.data, tokenizer=self._as_begun(config.data.tokenizer))
        return open_data(dataclasses.replace(config, data=data))

    def _find_first_tokenizer(self, name: str) -> str:
        """`name`, or a run's copy of it if that was begun with another end token."""
        tokenizer = self._tokenizer(name)
        now, usual = tokenizers.fingerprint(tokenizer), tokenizers.definition_fingerprint(tokenizer)
        for path in self._run_paths() if now != usual else ():
            if (path / tokenizers.FILE_NAME).exists():
                then = tokenizers.fingerprint(self._tokenizer(str(path)))
                if then.startswith(usual):
                    tokenizers.as_stored(tokenizer, then, self._workdir)  # It warns.
                    return name if then == now else str(path)
        return name

    def _run_paths(self) -> list[epath.Path]:
        """Without any run that was put there by hand."""
        paths = storage.children(self._workdir / "runs")
        return [path for path in paths if re.fullmatch("[0-9a-f]{12}", path.name)]

    def run_folder(self, config: Config) -> RunFolder:
        """The one to train in: that which an earlier command left unfinished, or a new one."""
        return RunFolder(self._workdir / "runs" / hosts.from_first(lambda: self._claim(config)))

    def _claim(self, config: Config) -> str:
        name = run_id(config)
        begun = self._unfinished[self._kind(config)]
        for other in [name] if name in begun else list(begun):
            if (edits := self._edits(config, begun[other])) is not None:
                # Held-out data has no part in the weights.
                if edits := [edit for edit in edits if edit not in HELD_OUT]:
                    raise self._refusal(config, edits)
                name = other
                del begun[other]
                break
        (folder := self._workdir / "runs" / name).mkdir(parents=True, exist_ok=True)
        record = {"config": to_fields(config), "contents": self.contents(config)}
        storage.write_manifest(folder / TRIAL, TRIAL_FORMAT, TRIAL_VERSION, record)
        return name

    @functools.cached_property
    def _unfinished(self) -> dict[str, dict[str, Row]]:
        """The records of the folders that have a checkpoint and no row."""
        rows = {row.get("run", n) for kind in self._rows.values() for n, row in kind.items()}
        found: dict[str, dict[str, Row]] = collections.defaultdict(dict)
        for path in self._run_paths():
            run = RunFolder(path)
            if path.name in rows or not saved_steps(run.checkpoints):
                continue
            if (path / TRIAL).exists():
                record = storage.read_manifest(path / TRIAL, TRIAL_FORMAT, TRIAL_VERSION)
            else:
                record = storage.read_json(path / MANIFEST)
                record["config"] = to_fields(run.read_config())
            found[self._kind(from_fields(Config, record.get("config")))][path.name] = record
        return found

    def _kind(self, config: Config) -> str:
        """Equal for configs that differ only in their paths and in keys that change no result."""
        stops_early = (config.train.stop_accuracy, config.train.stop_gain) != (None, None)
        idle = [key for key in self._idle if not (key == "eval_every" and stops_early)]
        defaults = {key: getattr(TrainConfig(), key) for key in (*idle, "init_from")}
        defaults["branch_from"] = config.train.branch_from and "a run"
        paths: Any = {"train": (), "eval": (), "test": (), "tokenizer": "", "format": "auto"}
        return run_id(
            dataclasses.replace(
                config,
                model=config.model.with_kernels("auto") if self._kernels_idle else config.model,
                data=dataclasses.replace(config.data, **paths),
                train=dataclasses.replace(config.train, **defaults),
                distill=config.distill and dataclasses.replace(config.distill, teacher=""),
            )
        )

    def _edits(self, config: Config, record: Row) -> list[str] | None:
        """What has changed in place since `record`; or None if it is a run on something else."""
        before = (record.get("fingerprints") or {}) | record.get("contents", {})
        then, now = _places(record["config"]), _places(to_fields(config))
        edits = []
        for name, content in self.contents(config).items():
            known = None not in (before.get(name), content)
            if known and before[name] == content:
                continue
            if then[name] != now[name]:
                return None
            if known or self._scored_another_length(config, record.get(name), content):
                edits.append(name)
        return edits

    def _scored_another_length(self, config: Config, scores: Any, content: str | None) -> bool:
        """All that a row of the first release can show. Some tokenizers blur the count."""
        if not (content and isinstance(scores, dict) and "tokens" in scores):
            return False
        tokenizer = self._tokenizer(config.data.tokenizer)
        plain = tokenizer.unscored_id is None and tokenizer.bos_id in (None, tokenizer.eos_id)
        count = sum(int(part.partition(":")[0]) for part in content.split(","))
        return plain and scores["tokens"] != count

    def _code(self, config: Config) -> str | None:
        if (key := repr(config.model)) not in self._codes:
            self._codes[key] = contents.of_code(config)
        return self._codes[key]

    def _refusal(self, config: Config, edits: list[str]) -> UserError:
        places = _places(to_fields(config))
        told = [f"the {_TOLD[name]} {', '.join(places[name])}".strip() for name in edits]
        again = f", or delete {self._folder.path} to score its runs again"
        return UserError(
            f"{' and '.join(told)} changed since the sweep began, so old and new scores cannot "
            f"be compared; undo that, or use a new --workdir{again * (set(edits) <= {*HELD_OUT})}"
        )


_TOLD = {
    "data": "data",
    "tokenizer": "tokenizer",
    "validation": "held-out data",
    "test": "test data",
    "weights": "weights in",
    "teacher": "teacher",
    "code": "code of your mixer",
}


def _places(fields: dict[str, Any]) -> dict[str, list[str]]:
    """Where each of a config's contents comes from, in one spelling."""
    data = fields["data"]
    named = {"data": data["train"], "validation": data["eval"], "test": data["test"]}
    train, teacher = fields["train"], (fields.get("distill") or {}).get("teacher")
    named |= {"tokenizer": [data["tokenizer"]], "teacher": [teacher]}
    named["weights"] = [train.get("branch_from") or train["init_from"]]
    kinds = (counted_kind(mixer["kind"]) for mixer in fields["model"]["mixers"].values())
    places = {name: [_spelling(path) for path in named[name] if path] for name in named}
    return places | {"code": sorted({kind for kind in kinds if ":" in kind})}


def _spelling(path: str) -> str:
    if path in (*tokenizers.BUILTIN, "gpt2") or storage.is_remote(path):
        return path.rstrip("/")
    return os.path.realpath(storage.resolve(path))
