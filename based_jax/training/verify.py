"""Checks all that a run or a token store holds, and changes none of it."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
from etils import epath

from based_jax.checkpoints import restoring, run_folder
from based_jax.checkpoints.damage import Damaged
from based_jax.config.schema import Config
from based_jax.data import store, tokenizers
from based_jax.data.store_check import Finding, check_store
from based_jax.model.weights import Blueprint
from based_jax.system import storage
from based_jax.training import metrics
from pallas_kernels.errors import UserError


def verify(path: epath.Path) -> tuple[str, list[Finding]]:
    """What kind of thing it is, and the state of each of its parts."""
    names = {child.name for child in storage.children(path)} if path.is_dir() else set()
    if names & {store.MANIFEST, store.PROGRESS, "00000.tokens"}:
        return "token store", _check_store(path, names)
    if {"checkpoints", "config.yaml"} <= names or (
        run_folder.MANIFEST in names
        and storage.is_manifest(path / run_folder.MANIFEST, run_folder.FORMAT)
    ):
        return "run", list(_check_run(run_folder.RunFolder(path), names))
    mend = storage.did_you_mean(path) or "check the path"
    raise UserError(f"{path} is not the folder of a token store or of a run; {mend}")


def _check_store(path: epath.Path, names: set[str]) -> list[Finding]:
    name = next((n for n in (store.MANIFEST, store.PROGRESS) if n in names), None)
    if name is None:
        return [Finding(store.MANIFEST, "damaged", "it is missing")]
    try:
        findings = check_store(path / name, store.read_manifest(path / name))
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
    yield _check_tokenizer(run, manifest)
    try:
        metrics.read_rows(run.path / "metrics.jsonl")
        if "metrics.jsonl" in names:
            yield Finding("metrics.jsonl", "unchecked", "it has no checksum, but its rows read")
    except UserError as error:
        yield Finding("metrics.jsonl", "damaged", str(error))
    try:
        config = run.read_config()
    except UserError as error:
        if isinstance(error.__cause__, ImportError):  # A mixer that this machine lacks.
            raise
        yield Finding("config.yaml", "damaged", str(error))
        yield Finding("checkpoints", "unchecked", "their shapes come from config.yaml")
        return
    if "settings" in manifest:
        yield Finding("config.yaml", "unchecked", "its fixed keys match; the rest may be edited")
    else:
        yield Finding("config.yaml", "unchecked", "this run.json has no copy of it, but it reads")
    yield from _check_checkpoints(run, config)


def _check_tokenizer(run: run_folder.RunFolder, manifest: dict[str, Any]) -> Finding:
    name, fingerprints = tokenizers.FILE_NAME, manifest.get("fingerprints")
    try:
        found = tokenizers.fingerprint(tokenizers.open_tokenizer(run.path / name))
    except UserError as error:
        return Finding(name, "damaged", str(error))
    if not isinstance(fingerprints, dict) or fingerprints.get("tokenizer", found) != found:
        return Finding(
            name, "damaged", f"it does not match the fingerprint in {run_folder.MANIFEST}"
        )
    return Finding(name, "sound")


def _check_checkpoints(run: run_folder.RunFolder, config: Config) -> list[Finding]:
    """An item at a time, so that the device needs room for only a third of a checkpoint."""
    steps, weights = (
        restoring.saved_steps(run.checkpoints),
        Blueprint(config.model.with_kernels("auto")).shapes,
    )
    findings, unread = [], []
    for step in steps:
        part = f"checkpoints/{step}"
        try:
            name = "notes"
            for name in restoring.restore(run.checkpoints, step, {}).notes["checksums"]:
                restoring.restore(run.checkpoints, step, functools.partial(_item, name, weights))
            findings.append(Finding(part, "sound"))
        except (Damaged, UserError) as error:
            if step not in restoring.saved_steps(run.checkpoints):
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
