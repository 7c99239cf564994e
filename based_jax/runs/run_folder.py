"""A run's folder: what it holds, and whether a command may continue it."""

import dataclasses
import os

from etils import epath

from based_jax import tokenizers
from based_jax.config import yaml_text
from based_jax.config.loading import from_fields, to_fields
from based_jax.config.schema import Config
from based_jax.nn.settings import Affects
from based_jax.runs import migrations
from based_jax.runs.identity import HELD_OUT, Fields, Record, Work, with_stored_defaults
from based_jax.runs.workdir import Workdir
from based_jax.system import storage
from pallas_kernels.errors import UserError

FORMAT, FORMAT_VERSION = "based-jax run", 2
MANIFEST = "run.json"
COMMIT_FILE = "commit_success.txt"


class RunFolder(Workdir):
    """run.json, config.yaml, tokenizer.json, checkpoints/ and the metrics.

    run.json holds the work as it was begun, and only ever gains entries. config.yaml is the config
    of the latest command.
    """

    def __init__(self, path: str | os.PathLike) -> None:
        super().__init__(path)
        self.checkpoints = self.path / "checkpoints"

    def steps(self) -> list[int]:
        return saved_steps(self.checkpoints)

    def manifest(self) -> Fields:
        path = self.path / MANIFEST
        manifest = storage.read_manifest(path, FORMAT, FORMAT_VERSION)
        if manifest["format_version"] == 1:
            manifest = migrations.run(manifest, self._config_fields(), self.path)
        kinds = {"config": dict, "defaults": dict, "contents": dict, "history": list, "kept": list}
        if not all(isinstance(manifest.get(key), kind) for key, kind in kinds.items()):
            raise UserError(f"{path} has lost part of its record; restore it")
        return manifest

    def begun(self) -> Record | None:
        """None until there is a checkpoint, since until then there is nothing to lose."""
        if MANIFEST not in (path.name for path in storage.children(self.path)):
            return None
        if not storage.is_manifest(self.path / MANIFEST, FORMAT):
            raise UserError(
                f"{self.path / MANIFEST} is not a run's, or is damaged; use a new folder"
            )
        if not self.steps():  # Only to refuse a newer version.
            storage.read_manifest(self.path / MANIFEST, FORMAT, FORMAT_VERSION)
            return None
        return Record(self.manifest())

    def read_config(self) -> Config:
        """config.yaml, in which only the keys that a resumed run may change can be edited."""
        config = from_fields(Config, self._config_fields())
        record = Record(self.manifest())
        config = with_stored_defaults(config, [record])
        if edits := list(record.other_settings(Work(config), Affects.TRAINING)):
            raise UserError(
                f"{self.path / 'config.yaml'} was edited: {', '.join(edits[:3])}; undo that, and "
                "to train with the change, use a new --workdir"
            )
        return config

    def has_finished(self, step: int, config: Config) -> bool | None:
        """Whether the run ended at that step, or None if its record cannot say."""
        manifest = self.manifest()
        if step >= config.train.steps or {"step": step, "ended": True} in manifest["history"]:
            return True
        return None if config.train.may_end_early and Record(manifest).is_upgraded else False

    def check_continues(self, work: Work) -> None:
        """Raises unless training here would continue the same run, or overwrite nothing."""
        present = {path.name for path in storage.children(self.path)}
        taken = present.intersection([*migrations.RUN_FILES.split(), "config.json"])
        # run.json is written first, and so stands for a claim on all the rest.
        if taken and MANIFEST not in present:
            raise UserError(f"{self.path} is not a run, but holds {min(taken)}; use a new folder")
        if (record := self.begun()) is None:
            return
        changes = list(record.other_settings(work, Affects.TRAINING))
        for name in record.other_contents(work):
            if name in ("optimizer", "objective") and not isinstance(work.contents[name], dict):
                changes.append(f"it was begun from Python with an {name} that is not given now")
            elif name not in HELD_OUT:  # They have no part in the weights.
                changes.append(record.difference(work, name))
        if changes:
            raise UserError(
                f"cannot resume {self.path}: {', '.join(changes[:3])}; undo the change, or use a "
                "new --workdir, with train.branch_from to keep the weights"
            )

    def record(
        self, work: Work, tokenizer: tokenizers.Tokenizer, step: int, said: Fields | str | None
    ) -> list[int]:
        """Writes down the work that goes on from `step`, and gives the checkpoints that stay.

        `said` is what the first weights' own configs said, which an export hands on.
        """
        work = Work(_with_full_paths(work.config), work.contents)
        if self.begun() is None:
            manifest: Fields = work.record() | {"history": [], "kept": [], "said": said}
        else:
            manifest = self._resumed(work, step)
        self._write_manifest(manifest)
        config = yaml_text.to_yaml(to_fields(work.config))
        storage.write_atomically(self.path / "config.yaml", config)
        storage.write_atomically(self.path / tokenizers.FILE_NAME, tokenizer.to_json())
        return manifest["kept"]

    def record_early_end(self, step: int) -> None:
        manifest = self.manifest()
        if (entry := {"step": step, "ended": True}) not in manifest["history"]:
            self._write_manifest(manifest | {"history": [*manifest["history"], entry]})

    def _resumed(self, work: Work, step: int) -> Fields:
        manifest = self.manifest()
        latest = Record(manifest).values
        changes = {
            key: found.value
            for key, found in work.settings.items()
            if latest.get(key, found.default) != found.value
        }
        if changes:
            manifest["history"].append({"step": step, "changes": changes})
        # A lower limit may be only a flag that was left out, so it spares what the last one kept.
        limit = latest.get("train.keep_checkpoints", 0)
        if work.config.train.keep_checkpoints < limit:
            manifest["kept"] = sorted({*manifest["kept"], *self.steps()[-limit:]})
        for owner, defaults in work.record()["defaults"].items():
            manifest["defaults"][owner] = defaults | manifest["defaults"].get(owner, {})
        for name, now in work.contents.items():
            then = manifest["contents"].get(name)
            if then in (None, {}) and name not in ("first weights", "parent run"):  # Not read now.
                manifest["contents"][name] = now
            elif isinstance(then, dict) and "sources" in then:
                then["sources"] |= now.get("sources", {})
        return manifest

    def _write_manifest(self, manifest: Fields) -> None:
        fields = {key: value for key, value in manifest.items() if not key.startswith("format")}
        storage.write_manifest(self.path / MANIFEST, FORMAT, FORMAT_VERSION, fields)

    def _config_fields(self) -> Fields:
        path = self.path / "config.yaml"
        try:
            fields = yaml_text.parse_yaml(path.read_bytes(), path)
        except FileNotFoundError:
            raise UserError(f"the run lacks {path}; restore it") from None
        if not isinstance(fields, dict):
            raise UserError(f"{path} is not a run's config; restore it")
        return fields


def saved_steps(folder: epath.Path) -> list[int]:
    """The steps whose saves were completed, oldest first."""
    steps = [int(path.name) for path in storage.children(folder) if path.name.isdecimal()]
    if storage.is_remote(folder):  # There Orbax cannot rename, so it marks the end with a file.
        steps = [step for step in steps if (folder / str(step) / COMMIT_FILE).exists()]
    return sorted(steps)


def _with_full_paths(config: Config) -> Config:
    """So that they hold from any directory."""

    def full(paths: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(storage.absolute, paths))

    def if_local(source: str) -> str:
        return str(storage.resolve(source)) if storage.resolve(source).exists() else source

    data = config.data
    data = dataclasses.replace(
        data, train=full(data.train), eval=full(data.eval), test=full(data.test)
    )
    train = dataclasses.replace(
        config.train,
        init_from=config.train.init_from and if_local(config.train.init_from),
        branch_from=config.train.branch_from and if_local(config.train.branch_from),
    )
    distill = config.distill
    if distill is not None:
        distill = dataclasses.replace(distill, teacher=if_local(distill.teacher))
    return dataclasses.replace(config, data=data, train=train, distill=distill)
