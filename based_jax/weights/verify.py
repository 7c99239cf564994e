"""Checks all that a run, an export or a token store holds, and changes none of it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from etils import epath

from based_jax import tokenizers
from based_jax.config.schema import Config
from based_jax.data import store
from based_jax.data.store import Finding, check_store
from based_jax.model.weights import Blueprint
from based_jax.runs import kernel_choices, metrics, restoring, run_folder
from based_jax.runs.damage import Damaged
from based_jax.system import storage
from based_jax.weights import export
from based_jax.weights.files import CheckpointFiles
from based_jax.weights.tensors import Safetensors
from pallas_kernels.errors import UserError


def verify(path: epath.Path) -> tuple[str, list[Finding]]:
    """What kind of thing it is, and the state of each of its parts."""
    names = {child.name for child in storage.children(path)} if path.is_dir() else set()
    if names & {store.MANIFEST, store.PROGRESS, "00000.tokens"}:
        return "token store", _check_store(path)
    if {"checkpoints", "config.yaml"} <= names or (
        run_folder.MANIFEST in names
        and storage.is_manifest(path / run_folder.MANIFEST, run_folder.FORMAT)
    ):
        return "run", list(_check_run(run_folder.RunFolder(path), names))
    if export.WEIGHTS in names:
        return "export", list(_check_export(path))
    fix = storage.did_you_mean(path) or "check the path"
    raise UserError(f"{path} is not the folder of a token store, a run or an export; {fix}")


def _check_export(path: epath.Path) -> Iterator[Finding]:
    try:
        config = CheckpointFiles(path).config()
    except UserError as error:
        yield Finding("config.json", "damaged", str(error))
        return
    yield Finding("config.json", "unchecked", "it has no checksum, but it reads")
    if "format" in config:
        storage.check_format(config, path / "config.json", export.FORMAT, export.FORMAT_VERSION)
        if "tokenizer" in config:
            yield _check_tokenizer(path, tokenizers.definition_fingerprint, config["tokenizer"])
    try:
        file = Safetensors(path / export.WEIGHTS)
        for tensor in file.tensors().values():
            tensor.read()
    except UserError as error:
        yield Finding(export.WEIGHTS, "damaged", str(error))
        return
    if file.checksums:
        yield Finding(export.WEIGHTS, "sound")
    else:
        yield Finding(export.WEIGHTS, "unchecked", "it has no checksums, but it reads")


def _check_store(folder: epath.Path) -> list[Finding]:
    path = store.find_manifest(folder)
    if path is None:
        return [Finding(store.MANIFEST, "damaged", "it is missing")]
    name = path.name
    try:
        findings = check_store(path, store.read_manifest(path))
    except store.Damaged:
        return [Finding(name, "damaged", "it is not a whole manifest, so nothing else is checked")]
    if name == store.PROGRESS:
        findings.append(
            Finding("later shards", "unchecked", "run its `based prepare` to finish it")
        )
    return findings


def _check_run(run: run_folder.RunFolder, names: set[str]) -> Iterator[Finding]:
    path = run.path / run_folder.MANIFEST
    if run_folder.MANIFEST not in names or not storage.is_manifest(path, run_folder.FORMAT):
        yield Finding(
            path.name, "damaged", "it is missing or not whole, so nothing else is checked"
        )
        return
    manifest = storage.read_manifest(path, run_folder.FORMAT, run_folder.FORMAT_VERSION)
    yield Finding(path.name, "unchecked", "it has no checksum of its own, but it reads")
    with contextlib.suppress(UserError):  # Then config.yaml is damaged, which is reported below.
        manifest = run.manifest()
    recorded = manifest.get("contents", {}).get("tokenizer")
    yield _check_tokenizer(run.path, tokenizers.fingerprint, recorded)
    try:
        metrics.read_rows(run.path / "metrics.jsonl")
        if "metrics.jsonl" in names:
            yield Finding("metrics.jsonl", "unchecked", "it has no checksum, but its rows read")
    except UserError as error:
        yield Finding("metrics.jsonl", "damaged", str(error))
    try:
        if kernel_choices.read(run):
            yield Finding(kernel_choices.FILE, "unchecked", "it has no checksum, but it reads")
    except UserError as error:
        yield Finding(kernel_choices.FILE, "damaged", str(error))
    try:
        config = run.read_config()
    except UserError as error:
        if isinstance(error.__cause__, ImportError):  # A mixer that this machine lacks.
            raise
        yield Finding("config.yaml", "damaged", str(error))
        yield Finding("checkpoints", "unchecked", "their shapes come from config.yaml")
        return
    yield Finding("config.yaml", "unchecked", "it matches run.json, and some keys may be edited")
    yield from _check_checkpoints(run, config)


def _check_tokenizer(
    folder: epath.Path, fingerprint: Callable[[tokenizers.Tokenizer], str], recorded: str | None
) -> Finding:
    name = tokenizers.FILE_NAME
    try:
        found = fingerprint(tokenizers.open_tokenizer(folder / name))
    except UserError as error:
        return Finding(name, "damaged", str(error))
    if recorded not in (None, found):
        return Finding(name, "damaged", "it does not match its recorded fingerprint")
    return Finding(name, "sound")


def _check_checkpoints(run: run_folder.RunFolder, config: Config) -> list[Finding]:
    """An item at a time, so that the device needs room for only a third of a checkpoint."""
    steps = run.steps()
    weights = Blueprint(config.model.with_kernels("auto")).shapes
    findings = []
    unread = []
    for step in steps:
        part = f"checkpoints/{step}"
        try:
            name = "notes"
            for name in restoring.restore(run.checkpoints, step, {}).notes["checksums"]:
                restoring.restore(run.checkpoints, step, functools.partial(_item, name, weights))
            findings.append(Finding(part, "sound"))
        except (Damaged, UserError) as error:
            if step not in run.steps():
                findings.append(Finding(part, "unchecked", "the live run has since dropped it"))
            elif isinstance(error, Damaged):
                findings.append(Finding(part, "damaged", f"{name}: {error}"))
            else:
                findings.append(Finding(part, "unchecked", str(error)))
                unread.append(error)
    if unread and all(finding.status != "damaged" for finding in findings):
        raise unread[0]
    if not steps:
        findings.append(Finding("checkpoints", "unchecked", "there are none"))
    return findings


def _item(item: str, weights: dict[str, Any], notes: dict[str, Any]) -> restoring.Arrays:
    """Laid out on one device here. Notes with no layout are of AdamW, whose shapes are known."""
    here = jax.NamedSharding(jax.sharding.Mesh(jax.local_devices()[:1], ("device",)), jax.P())
    known = {"adam": ((), "int32"), "failures": ((), "int32")}
    if item != "counters":
        known = {name: (x.shape, x.dtype) for name, x in weights.items()}
    forms = notes.get("layout", {}).get(item, known)
    return {item: {n: jax.ShapeDtypeStruct(*form, sharding=here) for n, form in forms.items()}}
