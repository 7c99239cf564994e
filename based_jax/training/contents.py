"""Fingerprints of what a run's config only names: its texts, first weights, teacher and code."""

import dataclasses
import itertools
import zlib
from collections.abc import Sequence

from based_jax.config.loading import with_paths
from based_jax.config.schema import Config
from based_jax.data import prepare
from based_jax.data.protocol import TrainingData
from based_jax.data.token_files import ArrayFile
from based_jax.runs import probes
from based_jax.runs.identity import (
    HELD_OUT,
    UNKNOWN_CODE,
    Contents,
    Record,
    Work,
    with_stored_defaults,
)
from based_jax.runs.run_folder import RunFolder
from based_jax.system import hosts, hub_data, storage
from based_jax.training import own_code
from based_jax.training.distillation import Distillation
from based_jax.training.objectives import Objective
from based_jax.training.progress import Job
from pallas_kernels.errors import UserError


def of_job(job: Job, objective: Objective) -> Contents:
    """Every host must call it."""
    config = job.trainer.config
    if isinstance(objective, Distillation) and config.distill:
        hosts.together(lambda: objective.check_reads(config, job.data.tokenizer))
    if job.contents is not None:
        found = dict(job.contents)
    else:
        found = of_text(job.data) | hosts.from_first(lambda: of_first_weights(config))
        found |= hosts.from_first(lambda: probes.of_layers(config.model, config.length))
        if isinstance(objective, Distillation) and config.distill:
            found |= objective.contents()
        if job.model is not None:
            found["first weights"] = probes.of_weights(job.model)
        elif not config.train.init_from and hosts.from_first(lambda: _began_in_memory(job.folder)):
            found["first weights"] = UNKNOWN_CODE  # No config can name them, so none has to.
    return found | own_code.contents(job.trainer, job.data, objective)


def of_text(data: TrainingData) -> Contents:
    return data.fingerprints | {split: data.checksums.get(split, "") for split in HELD_OUT}


def of_first_weights(config: Config) -> Contents:
    train = config.train
    if train.branch_from is not None:  # Then `init_from` is not read.
        return {
            "first weights": "",
            "parent run": of_checkpoint(train.branch_from, train.branch_step),
        }
    return {"first weights": of_checkpoint(train.init_from, train.init_step), "parent run": ""}


def of_checkpoint(source: str | None, step: int | None = None) -> str | None:
    """It reads little, since resuming needs none of these weights."""
    if source is None:
        return ""
    run = RunFolder(source)
    if not run.path.is_dir():  # A hub id, or a folder that has since been deleted.
        return None
    if steps := run.steps():  # Its notes hold a sum of each array.
        if step not in (None, *steps):
            return None
        notes = run.checkpoints / str(step or steps[-1]) / "notes" / "metadata"
        return f"{zlib.crc32(notes.read_bytes()):08x}"
    files = (path for path in storage.children(run.path) if path.suffix in (".safetensors", ".bin"))
    return (
        ",".join(ArrayFile(path, "u1", path.stat().length).fingerprint() for path in files) or None
    )


def settled(config: Config, records: Sequence[Record], shared: bool = False) -> Config:
    """With all that is left open as the work was begun, or else as it stands now.

    If the records are `shared` with other work, a step counts only where their contents note it.
    """
    if config.data.required and not (config.data.train or config.task or records):
        raise UserError(
            "this config is too large for the default corpus; give --data, or to try it on that "
            "all the same, set data.required=false"
        )
    config = with_stored_defaults(config, records)
    if config.data.special_tokens == "auto" and any(map(prepare.has_markers, config.data.train)):
        data = dataclasses.replace(config.data, special_tokens="tokens")
        config = dataclasses.replace(config, data=data)
    return _with_pinned_commits(_with_pinned_steps(config, records, shared), records)


def _with_pinned_commits(config: Config, records: Sequence[Record]) -> Config:
    """Names the commit of each data set on the hub, so that the data set may move on."""
    splits = {split: getattr(config.data, split) for split in ("train", "eval", "test")}
    paths = list(filter(hub_data.is_on_hub, itertools.chain(*splits.values())))
    if not paths:
        return config
    earlier = [p for r in records for split in splits for p in r.values.get(f"data.{split}", ())]
    pinned = dict(
        zip(paths, hosts.from_first(lambda: hub_data.pinned(paths, earlier)), strict=True)
    )
    at_commits = {split: [pinned.get(path, path) for path in own] for split, own in splits.items()}
    return with_paths(config, None, **at_commits)


def _with_pinned_steps(config: Config, records: Sequence[Record], shared: bool) -> Config:
    """Names the step of each run that `config` reads, so that the run may train on."""
    work = Work(config)

    def pinned(name: str, source: str | None, key: str) -> int | None:
        if source is None or work.settings[key].value is not None:
            return work.settings[key].value
        steps = hosts.from_first(RunFolder(source).steps)
        for record in records:
            step = record.contents.get(key) if shared else record.values.get(key)
            if step and (not record.has_moved(work, name) or (step in steps and not shared)):
                return step
        return max(steps, default=None)

    train = dataclasses.replace(
        config.train,
        init_step=pinned("first weights", config.train.init_from, "train.init_step"),
        branch_step=pinned("parent run", config.train.branch_from, "train.branch_step"),
    )
    distill = config.distill
    if distill is not None:
        distill = dataclasses.replace(
            distill, step=pinned("teacher", distill.teacher, "distill.step")
        )
    return dataclasses.replace(config, train=train, distill=distill)


def _began_in_memory(folder: RunFolder) -> bool:
    record = folder.begun()
    return record is not None and isinstance(record.contents.get("first weights"), dict)
