"""Models and tokenizers from wherever they are stored."""

import dataclasses
import functools
import os
import weakref
import zlib
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from based_jax.checkpoints import export
from based_jax.checkpoints.files import CheckpointFiles
from based_jax.checkpoints.formats import authors_mamba, catalogue
from based_jax.checkpoints.formats.settings import Settings
from based_jax.config.schema import Config, DataConfig
from based_jax.data import tokenizers
from based_jax.model.config import ModelConfig
from based_jax.model.language_model import LanguageModel
from based_jax.model.lora import Adapted
from based_jax.model.weights import Blueprint
from based_jax.system import terminal
from pallas_kernels.errors import UserError

Source = str | os.PathLike
ComputeType = Literal["float32", "bfloat16"]


class Stored(NamedTuple):
    """A model, how it expects its text to be cut, its run's config, and where it was stored.

    `tokenizer` gives its own, if it has one.
    """

    model: LanguageModel
    data: DataConfig
    run: Config | None = None
    source: str | None = None
    tokenizer: Callable[[], tokenizers.Tokenizer] | None = None


_origins: weakref.WeakKeyDictionary[LanguageModel, tuple] = weakref.WeakKeyDictionary()


def remembered(stored: Stored) -> Stored:
    """Notes what came with a model. As an attribute it would change the model's pytree."""
    _origins[stored.model] = stored[1:]
    return stored


def origin_of(model: LanguageModel) -> Stored:
    """What came with a model that `load` or `train` gave, or the defaults for any other."""
    length = min(DataConfig.length, model.config.learned_positions or DataConfig.length)
    return Stored(model, *_origins.get(model, (DataConfig(length=length),)))


def stated_length(stored: Stored) -> int | None:
    """The longest text that the model's makers allow, if it came from a config that says."""
    source = stored.source if stored.run is None else stored.run.train.init_from
    try:
        theirs = CheckpointFiles(source).config() if source else {}
    except UserError:  # It may be a run, or be gone.
        return None
    stated = (theirs.get("text_config") or theirs).get(export.LONGEST)
    return stated if isinstance(stated, int) else None


def of_run(model: LanguageModel, config: Config, folder: os.PathLike) -> Stored:
    data = dataclasses.replace(config.data, length=config.length, tokenizer=str(folder))
    return Stored(model, data, dataclasses.replace(config, data=data), str(folder))


def load(
    source: Source, *, dtype: ComputeType | None = None, mesh: Mesh | None = None
) -> LanguageModel:
    """Loads a run, an export, or a model of a foreign family that we know, by folder or hub id.

    Args:
        dtype: the type to compute in. By default ours keep their own, and others get float32.
        mesh: shards the weights over it as they are read. By default, that of `jax.set_mesh`.
    """
    return load_stored(source, dtype=dtype, mesh=mesh).model


def load_tokenizer(source: Source) -> tokenizers.Tokenizer:
    """The tokenizer of whatever `load` takes; or `bytes`, `gpt2` or a tokenizer.json."""
    if source in (*tokenizers.BUILTIN, "gpt2") or os.path.isfile(source):
        return tokenizers.open_tokenizer(os.fspath(source))
    files = CheckpointFiles(source)
    if files.on_hub and _uses_gpt2s_tokenizer(files):
        path = files.find_optional(tokenizers.FILE_NAME)
    else:
        path = files.find(tokenizers.FILE_NAME)
    if path is not None:
        return tokenizers.open_tokenizer(path, files.find_optional)
    if not _uses_gpt2s_tokenizer(files):
        neox = ", which for state-spaces' Mambas is that of EleutherAI/gpt-neox-20b"
        raise UserError(
            f"{source} has no {tokenizers.FILE_NAME}; put it in a folder with the model's own"
            + neox * ("ssm_cfg" in files.config())
        )
    tokenizer = tokenizers.open_tokenizer("gpt2")
    if Settings(files.config(), files.source).size("vocab_size", 50277) < tokenizer.vocab_size:
        terminal.warn(f"{source} has no tokenizer, and too few ids for GPT-2's, which is used.")
    return tokenizer


def tokenizer_if_stored(source: Source) -> tokenizers.Tokenizer | None:
    stored = CheckpointFiles(source).find_optional(tokenizers.FILE_NAME)
    return load_tokenizer(source) if stored else None


def _uses_gpt2s_tokenizer(files: CheckpointFiles) -> bool:
    """The BASED authors' checkpoints carry none, and all use that one."""
    if files.on_hub and files.find("config.json") is None:
        return False
    fields = files.config()
    if "ssm_cfg" in fields:
        return authors_mamba.is_the_authors(Settings(fields, files.source))
    return "format" not in fields and fields.get("model_type", "gpt2") == "gpt2"


def load_stored(
    source: Source, *, dtype: ComputeType | None = None, mesh: Mesh | None = None
) -> Stored:
    if mesh is None:
        in_use = jax.sharding.get_mesh()
        mesh = Mesh(jax.local_devices()[:1], ("device",)) if in_use.empty else in_use
    with jax.set_mesh(None):  # The caller's own may hold other devices.
        stored = _load(files := CheckpointFiles(source), dtype, mesh)
    return remembered(stored._replace(tokenizer=_tokenizer_as_now(files)))


def _tokenizer_as_now(files: CheckpointFiles) -> Callable[[], tokenizers.Tokenizer]:
    """It is read only if it is wanted, and by then the folder may hold another model."""

    def checksum() -> int | None:
        path = None if files.on_hub else files.find(tokenizers.FILE_NAME)
        return path and zlib.crc32(path.read_bytes())  # type: ignore[return-value]

    then = checksum()

    def tokenizer() -> tokenizers.Tokenizer:
        if checksum() != then:
            raise UserError(f"{files.source} no longer holds this model's tokenizer; restore it")
        return load_tokenizer(files.source if files.on_hub else files.folder)

    return tokenizer


def model_config(source: Source) -> ModelConfig:
    """That of what `load` would give, with nothing put on a device."""
    files = CheckpointFiles(source)
    if _is_run(files):
        from based_jax.checkpoints.run_folder import RunFolder

        return RunFolder(files.folder).read_config().model.with_kernels("auto")
    if "format" in files.config():
        return export.read_config(files)[0]
    family, config = catalogue.recognise(files.config(), files.source)
    return family.as_stored(config, files.tensors)


def _is_run(files: CheckpointFiles) -> bool:
    return not files.on_hub and files.find("run.json") is not None


def _load(files: CheckpointFiles, dtype: ComputeType | None, mesh: Mesh) -> Stored:
    if _is_run(files):
        return _load_run(files, dtype, mesh)
    if "format" in files.config():
        config, data = export.read_config(files)
        blueprint = Blueprint(dataclasses.replace(config, dtype=dtype or config.dtype))
        blueprint.check(stored := files.tensors(), files.source)
        largest_first = sorted(stored, key=lambda name: -blueprint.shapes[name].size)
        weights: Any = ((name, stored[name].read()) for name in largest_first)
    else:
        family, config = catalogue.recognise(files.config(), files.source)
        config, data = (
            family.as_stored(config, fetch := functools.cache(files.tensors)),
            DataConfig(),
        )
        blueprint = Blueprint(dataclasses.replace(config, dtype=dtype or config.dtype))
        weights = family.weights.read(fetch(), blueprint, files.source)
    wanted = blueprint.abstract(mesh)
    placed = {name: _place(array, wanted[name]) for name, array in weights}
    source = files.source if files.on_hub else str(files.folder)
    return Stored(blueprint.build(placed), data, None, source)


def _load_run(files: CheckpointFiles, dtype: ComputeType | None, mesh: Mesh) -> Stored:
    from based_jax.checkpoints.restoring import restore_newest
    from based_jax.checkpoints.run_folder import RunFolder

    run = RunFolder(files.folder)
    config = run.read_config()
    # The choice of kernels belongs to the machine that trained it.
    model = dataclasses.replace(config.model, dtype=dtype or config.model.dtype)
    blueprint = Adapted(model.with_kernels("auto"), config.lora)
    restored = restore_newest(run.checkpoints, {"weights": blueprint.abstract(mesh)})
    if restored is None:
        raise UserError(f"the run {files.source} has no checkpoint yet; train it further")
    return of_run(blueprint.build(restored.arrays["weights"]), config, run.path)


def _place(array: np.ndarray, like: Any) -> jax.Array:
    return jax.make_array_from_callback(
        array.shape, like.sharding, lambda index: np.asarray(array[index], like.dtype, order="C")
    ).block_until_ready()
