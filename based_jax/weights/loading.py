"""Models and tokenizers from wherever they are stored."""

import dataclasses
import functools
import os
from collections.abc import Iterable
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh

from based_jax import tokenizers
from based_jax.config.schema import DataConfig
from based_jax.model.config import ModelConfig
from based_jax.model.language_model import LanguageModel
from based_jax.model.lora import Adapted
from based_jax.model.weights import Blueprint
from based_jax.runs.run_folder import RunFolder
from based_jax.system import hub, storage
from based_jax.tokenizers import Tokenizer
from based_jax.weights import export, source_settings
from based_jax.weights.files import CheckpointFiles
from based_jax.weights.formats import authors_mamba, catalogue
from based_jax.weights.formats.settings import Settings
from based_jax.weights.origin import Origin, of_run
from pallas_kernels.errors import UserError

Source = str | os.PathLike
ComputeType = Literal["float32", "bfloat16"]
GPT2_IDS = 50_257


def load(
    source: Source,
    *,
    dtype: ComputeType | None = None,
    mesh: Mesh | None = None,
    step: int | None = None,
) -> LanguageModel:
    """Loads a run, an export, or a model of a foreign family that we know, by folder or hub id.

    Args:
        dtype: the type to compute in. By default ours keep their own, and others get float32.
        mesh: shards the weights over it as they are read. By default, that of `jax.set_mesh`.
        step: which of a run's checkpoints; by default, the newest that is sound.
    """
    if mesh is None:
        in_use = jax.sharding.get_mesh()
        mesh = Mesh(jax.local_devices()[:1], ("device",)) if in_use.empty else in_use
    files = CheckpointFiles(source)
    with jax.set_mesh(None):  # The caller's own may hold other devices.
        if _is_run(files):
            return _load_run(files, dtype, mesh, step)
        if step is not None:
            raise UserError(f"{source} is not a run, so it has no step {step}; leave the step out")
        return _load_export(files, dtype, mesh)


def tokenizer_for(origin: Origin, given: Tokenizer | Source | None = None) -> Tokenizer:
    """The one that is `given`, or else the model's own."""
    chosen = origin.tokenizer if given is None else given
    if chosen is None:
        raise UserError(
            f"the model has no tokenizer; give tokenizer=, or put its {tokenizers.FILE_NAME} in "
            "its folder"
        )
    return load_tokenizer(chosen) if isinstance(chosen, str | os.PathLike) else chosen


def carried_tokenizer(origin: Origin) -> Tokenizer | None:
    """`tokenizer_for`, but None for a model that has none."""
    if not isinstance(origin.tokenizer, str):
        return origin.tokenizer
    return load_tokenizer("gpt2") if origin.tokenizer == "gpt2" else own_tokenizer(origin.tokenizer)


def said_of(origin: Origin) -> source_settings.Said:
    """What the foreign checkpoint said that a model descends from, or nothing."""
    said = origin.said
    seen = set()
    while isinstance(said, str) and said not in seen:
        seen.add(said)
        if not (hub.is_hub_id(said) or storage.resolve(said).is_dir()):  # It has been deleted.
            return {}
        files = CheckpointFiles(said)
        if _is_run(files):
            said = RunFolder(files.folder).manifest().get("said")
        else:
            said = (
                export.read(files)[1].said
                if "format" in files.config()
                else source_settings.read(files)
            )
    return said if isinstance(said, dict) else {}


def load_tokenizer(source: Source) -> tokenizers.Tokenizer:
    """The tokenizer of whatever `load` takes; or `bytes`, `gpt2` or a tokenizer.json."""
    name = os.fspath(source)
    is_named = name in (*tokenizers.BUILTIN, "gpt2") and isinstance(source, str)
    is_checkpoint = storage.resolve(name).is_dir() or (
        hub.is_hub_id(name) and not name.endswith(".json")
    )
    if is_named or not is_checkpoint:
        return tokenizers.open_tokenizer(name)
    files = CheckpointFiles(source)
    if files.on_hub and _uses_gpt2s_tokenizer(files):
        path = files.find_optional(tokenizers.FILE_NAME)
    else:
        path = files.find(tokenizers.FILE_NAME)
    if path is not None:
        return _as_recorded(tokenizers.open_tokenizer(path, files.find_optional), files)
    if not _uses_gpt2s_tokenizer(files):
        hint = ""
        if "ssm_cfg" in files.config():
            hint = ", which for state-spaces' Mambas is that of EleutherAI/gpt-neox-20b"
        raise UserError(
            f"{source} has no {tokenizers.FILE_NAME}; put it in a folder with the model's own{hint}"
        )
    if not _implies_gpt2s_tokenizer(files):
        raise UserError(
            f"{source} has no {tokenizers.FILE_NAME}, and too few ids for GPT-2's; put its own in "
            "its folder"
        )
    return tokenizers.open_tokenizer("gpt2")


def own_tokenizer(source: Source) -> Tokenizer | None:
    """`load_tokenizer`, but None for a checkpoint that neither has one nor implies one."""
    files = CheckpointFiles(source)
    has_one = files.find_optional(tokenizers.FILE_NAME) or _implies_gpt2s_tokenizer(files)
    return load_tokenizer(source) if has_one else None


def _as_recorded(tokenizer: Tokenizer, files: CheckpointFiles) -> Tokenizer:
    """Raises if a run or an export of ours was made with another."""
    recorded = None
    found = tokenizers.definition_fingerprint(tokenizer)
    if _is_run(files):
        recorded = RunFolder(files.folder).manifest()["contents"].get("tokenizer")
    elif files.find("config.json") and "format" in files.config():
        recorded = files.config().get("tokenizer")
    if recorded and not recorded.startswith(found):  # A run's also has its end token.
        raise UserError(
            f"the {tokenizers.FILE_NAME} of {files.source} is not the one that it was made with; "
            "restore it, or if you mean it, give that file itself as the tokenizer"
        )
    return tokenizer


def _tokenizer_to_carry(files: CheckpointFiles) -> Tokenizer | str | None:
    """A folder's is read now, since by the time that it is wanted another model may be there."""
    if files.on_hub:
        return files.source
    if files.find(tokenizers.FILE_NAME) is None:
        return "gpt2" if _implies_gpt2s_tokenizer(files) else None
    try:
        return load_tokenizer(files.folder)
    except UserError:  # The model still serves for ids. Whatever needs text meets this again.
        return str(files.folder)


def _implies_gpt2s_tokenizer(files: CheckpointFiles) -> bool:
    if _is_run(files) or not _uses_gpt2s_tokenizer(files):
        return False
    return Settings(files.config(), files.source).size("vocab_size", 50277) >= GPT2_IDS


def _uses_gpt2s_tokenizer(files: CheckpointFiles) -> bool:
    """The BASED authors' checkpoints carry none, and all use that one."""
    if files.on_hub and files.find("config.json") is None:
        return False
    fields = files.config()
    if "ssm_cfg" in fields:
        return authors_mamba.is_the_authors(Settings(fields, files.source))
    return "format" not in fields and fields.get("model_type", "gpt2") == "gpt2"


def model_config(source: Source, check_head: bool = True) -> ModelConfig:
    """That of what `load` would give, with nothing put on a device.

    Without `check_head`, a head that is said to be tied counts as tied, which spares a download.
    """
    files = CheckpointFiles(source)
    if _is_run(files):
        return RunFolder(files.folder).read_config().model.with_kernels("auto")
    if "format" in files.config():
        return export.read(files)[0]
    return _foreign(files, functools.cache(files.tensors), check_head)[1]


def _foreign(files: CheckpointFiles, tensors: Any, check_head: bool) -> tuple[Any, ModelConfig]:
    """Its family, and its config as far as the stored weights correct it."""
    family, config = catalogue.recognise(files.config(), files.source)
    config = family.as_stored(config, tensors)
    return family, family.with_own_head(config, tensors) if check_head else config


def _is_run(files: CheckpointFiles) -> bool:
    return not files.on_hub and files.find("run.json") is not None


def _load_export(files: CheckpointFiles, dtype: ComputeType | None, mesh: Mesh) -> LanguageModel:
    weights: Iterable[tuple[str, np.ndarray]]
    if "format" in files.config():
        config, origin = export.read(files)
        blueprint = Blueprint(dataclasses.replace(config, dtype=dtype or config.dtype))
        blueprint.check(stored := files.tensors(), files.source)
        largest_first = sorted(stored, key=lambda name: -blueprint.shapes[name].size)
        weights = ((name, stored[name].read()) for name in largest_first)
    else:
        # It reads no longer rows by default than its makers allow.
        length = min(
            DataConfig.length, source_settings.stated_length(files.config()) or DataConfig.length
        )
        said = files.source if files.on_hub else source_settings.read(files)
        origin = Origin(data=DataConfig(length=length), said=said)
        tensors = functools.cache(files.tensors)
        family, config = _foreign(files, tensors, check_head=True)
        blueprint = Blueprint(dataclasses.replace(config, dtype=dtype or config.dtype))
        weights = family.weights.read(tensors(), blueprint, files.source)
    wanted = blueprint.abstract(mesh)
    model = blueprint.build({name: _place(array, wanted[name]) for name, array in weights})
    origin = dataclasses.replace(origin, tokenizer=_tokenizer_to_carry(files))
    return origin.given_to(model)


def _load_run(
    files: CheckpointFiles, dtype: ComputeType | None, mesh: Mesh, step: int | None
) -> LanguageModel:
    from based_jax.runs import restoring  # Orbax is slow to import.

    run = RunFolder(files.folder)
    config = run.read_config()
    # The choice of kernels belongs to the machine that trained it.
    model = dataclasses.replace(config.model, dtype=dtype or config.model.dtype)
    blueprint = Adapted(model.with_kernels("auto"), config.lora)
    shapes = blueprint.abstract(mesh)

    def wanted(notes: dict[str, Any]) -> restoring.Arrays:
        averaged = {name: shapes[name] for name in notes["checksums"].get(restoring.AVERAGED, ())}
        return {"weights": shapes} | ({restoring.AVERAGED: averaged} if averaged else {})

    if step is not None:
        restored = restoring.restore_step(run.checkpoints, step, wanted)
    elif newest := restoring.restore_newest(run.checkpoints, wanted):
        restored = newest
    else:
        raise UserError(f"the run {files.source} has no checkpoint yet; train it further")
    origin = of_run(config, str(run.path), _tokenizer_to_carry(files), run.manifest().get("said"))
    finished = run.has_finished(restored.step, config)
    origin = dataclasses.replace(origin, step=restored.step, finished=finished)
    weights = restored.arrays["weights"] | restored.arrays.get(restoring.AVERAGED, {})
    return origin.given_to(blueprint.build(weights))


def _place(array: np.ndarray, like: Any) -> jax.Array:
    return jax.make_array_from_callback(
        array.shape, like.sharding, lambda index: np.asarray(array[index], like.dtype, order="C")
    ).block_until_ready()
