"""What a sweep's folder already holds: the rows of finished runs, and the folders of cut ones."""

import collections
import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from etils import epath
from flax import nnx

from based_jax import tokenizers
from based_jax.config.loading import to_fields
from based_jax.config.schema import Config
from based_jax.data.protocol import TrainingData
from based_jax.data.training_data import open_data
from based_jax.evaluation.held_out import held_out_scores
from based_jax.model.weights import Blueprint
from based_jax.nn.settings import Affects
from based_jax.runs import probes
from based_jax.runs.identity import (
    HELD_OUT,
    TOLERANCE,
    TOLERANCE_16_BIT,
    Contents,
    Fields,
    Record,
    Work,
    earlier_defaults,
)
from based_jax.runs.rows import Row, RowFolder, name_of
from based_jax.runs.run_folder import RunFolder
from based_jax.system import hosts, storage, terminal
from based_jax.system.mesh import make_mesh
from based_jax.training import contents, start
from based_jax.training.distillation import Distillation
from based_jax.training.step import with_trial
from based_jax.weights.loading import load
from pallas_kernels.errors import UserError


class _Entry(NamedTuple):
    """A run's name and record, and its row if it has one."""

    name: str
    record: Record
    row: Row | None = None


class Ledger:
    """A run is found by what it is, however it is spelt. Every host makes each call."""

    def __init__(
        self,
        workdir: epath.Path,
        points: Sequence[Config],
        borrowed: Sequence[Row] = (),
        own_code: Callable[[Config], Contents] | None = None,
    ) -> None:
        """`borrowed` rows are copied in where they are of a run that is wanted.

        `own_code` gives the probes of the user's optimiser and objective, if there are any.
        """
        self._workdir = workdir
        self._own_code = own_code
        self._borrowed = collections.defaultdict(list)
        for row in borrowed:
            entry = _Entry(name_of(row["config"]), _record(row), row)
            self._borrowed[row["learning_rate"], row["seed"]].append(entry)
        self._folder = RowFolder(workdir / "rows")
        self._pinned: set[tuple[str, int]] = set()
        self._varied = _varied_keys(points)
        self._seen: dict[Any, Contents] = {}
        self._tokenizer = functools.cache(tokenizers.open_tokenizer)
        self._as_begun = functools.cache(self._find_first_tokenizer)
        self.read()
        scored = {row.get("run", name) for name, _, row in self._all_rows() if row}
        manifests = hosts.from_first(lambda: self._manifests(scored))
        self._unfinished = [_Entry(name, Record(found)) for name, found in manifests.items()]

    def read(self) -> None:
        """Takes in the rows that other machines have added too."""
        self._rows: dict[tuple[float, int], dict[str, _Entry]] = collections.defaultdict(dict)
        for name, row in hosts.from_first(self._folder.read).items():
            self._keep(name, row)

    def settled(self, config: Config) -> Config:
        """With all that is left open as the sweep was begun, or else as it stands now."""
        records = [entry.record for entry in (*self._all_rows(), *self._unfinished)]
        settled = contents.settled(config, records, shared=True)
        kept = [key for key in earlier_defaults(config, records) if self._was_wrong(config, key)]
        if kept and not any(_is_run_of(settled, record) for record in records):
            raise UserError(
                f"this sweep began with the default {', '.join(kept)}, which has since been "
                "corrected; use a new --workdir, or set that to compare with its old points"
            )
        self._pinned |= _steps(settled) - _steps(config)
        return settled

    def add(self, config: Config, row: Row) -> None:
        """It takes the place of the row of the same run, if that was cut short and has gone on."""
        earlier = self._finished(config)
        name = earlier.name if earlier else name_of(to_fields(config))
        hosts.on_first(lambda: self._folder.write(name, row))
        self._keep(name, row)

    def row(self, config: Config) -> Row | None:
        """Raises if there is one, but what it was made from has been edited since."""
        entry = self._finished(config)
        # The first release named a run's folder as it did its row's file, and not in the row.
        return {"run": entry.name} | entry.row if entry and entry.row else None

    def run_folder(self, config: Config) -> RunFolder:
        """The one to train in: that which an earlier command left, or a new one."""
        entry = self._find(config, self._unfinished, ignored=HELD_OUT) or self._finished(config)
        name = (entry.row or {}).get("run", entry.name) if entry else name_of(to_fields(config))
        return RunFolder(self._workdir / "runs" / hosts.from_first(lambda: name))

    def contents(self, config: Config, data: TrainingData | None = None) -> Contents:
        """As they were first seen. Raises if `data`, which was opened since, has changed."""
        found = self._once(_of_first_weights, config, _weights_key(config))
        found = found | dict(_steps(config) & self._pinned)
        found = found | self._once(_of_layers, config, (repr(config.model), config.length))
        if config.distill is not None:
            found |= self._once(_of_teacher, config, config.distill)
        found |= {"optimizer": "", "objective": ""}
        if self._own_code is not None:
            plain = with_trial(config, 0, 0)
            found |= self._once(self._own_code, plain, repr(plain))
        if config.task is not None:
            return found | self._once(
                _of_task, config, repr((config.task, config.examples.train[0]))
            )
        key = dataclasses.replace(config.data, seed=0), config.train.eval_tokens
        if key not in self._seen:
            self._seen[key] = contents.of_text(data or self.open_data(config))
        text = self._seen[key]
        now = contents.of_text(data) if data else text
        if edits := [name for name in now if now[name] != text[name]]:
            raise self._refusal(Record(Work(config).record()), edits)
        return text | found

    def open_data(self, config: Config) -> TrainingData:
        """With documents that end as they did when the sweep began."""
        if config.task is not None:
            return open_data(config)
        tokenizer = self._as_begun(config.data.tokenizer)
        return open_data(config, start.as_first_weights_read(tokenizer, config))

    def _was_wrong(self, config: Config, default: str) -> bool:
        """Whether a new point would give a wrong result under that earlier default."""
        if default.startswith("data.start_token"):
            return bool(self._tokenizer(config.data.tokenizer).opening_for(""))
        if default.startswith("train.update_variables"):
            variables = Blueprint(config.model).variables.values()
            return not all(isinstance(variable, nnx.Param) for variable in variables)
        return default.startswith("model.")

    def _keep(self, name: str, row: Row) -> None:
        self._rows[row["learning_rate"], row["seed"]][name] = _Entry(name, _record(row), row)

    def _manifests(self, left_out: set[str]) -> dict[str, Fields]:
        folders = [RunFolder(path) for path in self._run_paths() if path.name not in left_out]
        return {folder.path.name: folder.manifest() for folder in folders if folder.begun()}

    def _all_rows(self) -> list[_Entry]:
        return [entry for entries in self._rows.values() for entry in entries.values()]

    def _once(self, take: Callable[[Config], Contents], config: Config, key: Any) -> Contents:
        if (take, key) not in self._seen:
            self._seen[take, key] = take(config)
        return self._seen[take, key]

    def _finished(self, config: Config) -> _Entry | None:
        trial = config.optimizer.learning_rate, config.train.seed
        found = self._find(config, _whole_first(self._rows[trial].values()))
        for entry in () if found else _whole_first(self._borrowed[trial]):
            with contextlib.suppress(UserError):  # It is of other contents.
                found = self._find(config, [entry])
            if found and (row := found.row):
                hosts.on_first(functools.partial(self._folder.write, found.name, row))
                self._keep(found.name, row)
                break
        return found

    def _find(
        self, config: Config, entries: Iterable[_Entry], ignored: Sequence[str] = ()
    ) -> _Entry | None:
        work = Work(config)
        counted = set(self._varied)
        if config.train.may_end_early:
            counted.add("train.eval_every")
        refusal = None
        for entry in entries:
            record = entry.record
            if next(record.other_settings(work, Affects.SCORES, counted), None):
                continue
            work.contents = self.contents(config)
            edits = record.other_contents(work) + self._scored_another_length(record, work)
            if not config.train.may_end_early:  # Else held-out data has shaped the training.
                edits = [name for name in edits if name not in ignored]
            if any(record.has_moved(work, name) for name in edits):
                continue  # It is a run on something else.
            if edits := [name for name in edits if name not in ignored]:
                refusal = refusal or self._refusal(record, edits)
                continue
            return self._checked_again(entry, work) if _is_unchecked(entry, work) else entry
        if refusal:
            raise refusal
        return None

    def _checked_again(self, entry: _Entry, work: Work) -> _Entry:
        """A row of an earlier release stands, and is filled in, if its run scores the same."""
        assert entry.row is not None
        config = work.config
        folder = RunFolder(self._workdir / "runs" / entry.row.get("run", entry.name))
        then = (entry.row["validation"] or {}).get("loss")
        if then is not None and hosts.from_first(folder.steps):
            mesh = make_mesh(config.mesh)
            model = load(folder.path, mesh=mesh)
            now = held_out_scores(model, self.open_data(config), "validation", mesh, config.train)
            tolerance = TOLERANCE if config.model.dtype == "float32" else TOLERANCE_16_BIT
            if not math.isclose(now["loss"], then, rel_tol=tolerance):
                raise self._refusal(entry.record, _unrecorded(entry.record, work), "or")
        else:
            terminal.warn(
                "some rows are from an earlier release and have no run to score again, so an "
                "edit to held-out data or to your own mixers since then may go unseen."
            )
        row = entry.row | {"contents": work.contents | entry.row["contents"]}
        hosts.on_first(lambda: self._folder.write(entry.name, row))
        self._keep(entry.name, row)
        return _Entry(entry.name, Record(row), row)

    def _scored_another_length(self, record: Record, work: Work) -> list[str]:
        """All that a row of the first release can show. Some tokenizers blur the count."""
        splits = []
        for split in HELD_OUT:
            then = record.contents.get(f"{split} tokens")
            if then is None or not work.contents.get(split):
                continue
            tokenizer = self._tokenizer(work.config.data.tokenizer)
            exact = tokenizer.unscored_id is None and tokenizer.bos_id in (None, tokenizer.eos_id)
            now = sum(int(part.partition(":")[0]) for part in work.contents[split].split(","))
            if exact and then != now:
                splits.append(split)
        return splits

    def _find_first_tokenizer(self, name: str) -> tokenizers.Tokenizer:
        """The one of that name, as an earlier release read it if that began the sweep."""
        tokenizer = self._tokenizer(name)
        plain = tokenizers.definition_fingerprint(tokenizer.unextended())
        for path in self._run_paths() if tokenizers.fingerprint(tokenizer) != plain else ():
            if (path / tokenizers.FILE_NAME).exists():
                then = tokenizers.fingerprint(self._tokenizer(str(path)))
                if then.startswith(plain):
                    return tokenizers.as_stored(tokenizer, then, self._workdir)
        return tokenizer

    def _run_paths(self) -> list[epath.Path]:
        """Without any run that was put there by hand."""
        paths = storage.children(self._workdir / "runs")
        return [path for path in paths if re.fullmatch("[0-9a-f]{12}", path.name)]

    def _refusal(self, record: Record, edits: list[str], link: str = "and") -> UserError:
        what = f" {link} ".join(f"the {record.described(name)}" for name in edits[:2])
        again = ""
        if set(edits) <= set(HELD_OUT):
            again = f", or delete {self._folder.path} to score its runs again"
        return UserError(
            f"{what} changed since the sweep began, so old and new scores cannot be compared; "
            f"undo that, or use a new --workdir{again}"
        )


def _is_run_of(point: Config, record: Record) -> bool:
    trial = record.values["optimizer.learning_rate"], record.values["train.seed"]
    return not any(record.other_settings(Work(with_trial(point, *trial)), Affects.TRAINING))


def _record(row: Row) -> Record:
    """A row that names no optimiser or objective had the config's."""
    return Record(row | {"contents": {"optimizer": "", "objective": ""} | row["contents"]})


def _whole_first(entries: Iterable[_Entry]) -> list[_Entry]:
    """Where machines' rows were copied together, a whole run counts before one that was cut."""
    return sorted(entries, key=lambda entry: "behind" in (entry.row or {}))


def _varied_keys(points: Sequence[Config]) -> set[str]:
    """Whoever varies a key that changes no result, such as the kernels, is comparing speeds."""
    values = collections.defaultdict(set)
    for config in points:
        for key, found in Work(config).settings.items():
            is_speed = found.affects is Affects.NOTHING and key != "train.update_variables"
            if is_speed or key.endswith(".kind"):
                values[key].add(repr(found.value))
    return {key for key in values if len(values[key]) > 1}


def _is_unchecked(entry: _Entry, work: Work) -> bool:
    return entry.row is not None and bool(_unrecorded(entry.record, work))


def _unrecorded(record: Record, work: Work) -> list[str]:
    names = [name for name in work.contents if name in HELD_OUT or name.startswith("mixer ")]
    return [name for name in names if name not in record.contents and work.contents[name]]


def _steps(config: Config) -> set[tuple[str, int]]:
    """Each key that names a step of another run, with that step."""
    steps = {
        "train.init_step": config.train.init_step,
        "train.branch_step": config.train.branch_step,
        "distill.step": config.distill.step if config.distill else None,
    }
    return {(key, step) for key, step in steps.items() if step is not None}


def _of_first_weights(config: Config) -> Contents:
    return hosts.from_first(lambda: contents.of_first_weights(config))


def _weights_key(config: Config) -> tuple[str | int | None, ...]:
    train = config.train
    return train.init_from, train.init_step, train.branch_from, train.branch_step


def _of_layers(config: Config) -> Contents:
    return hosts.from_first(lambda: probes.of_layers(config.model, config.length))


def _of_task(config: Config) -> Contents:
    return dict(open_data(config).fingerprints)


def _of_teacher(config: Config) -> Contents:
    assert config.distill is not None
    mesh = make_mesh(config.mesh)
    files = contents.of_checkpoint(config.distill.teacher, config.distill.step)
    return Distillation.abstract(config, mesh).loaded(mesh).contents() | {"teacher's files": files}
