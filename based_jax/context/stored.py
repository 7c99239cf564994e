"""A context as one safetensors file: the state's arrays, and a note of what they belong to."""

import json
import os
import zlib
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy

from based_jax.config.loading import from_fields, to_fields
from based_jax.inference.reader import Reader
from based_jax.model.config import ModelConfig
from based_jax.model.equivalence import differences
from based_jax.model.weights import weights_of
from based_jax.runs import migrations, probes
from based_jax.runs.checksums import fingerprint
from based_jax.runs.identity import probes_agree
from based_jax.system import hosts, storage
from based_jax.tokenizers.incremental import OpenText
from based_jax.weights.export import whole
from based_jax.weights.tensors import Safetensors
from pallas_kernels.errors import UserError

FORMAT, FORMAT_VERSION, NOTE = "based-jax context", 2, "context"


class Place(NamedTuple):
    """The tokens at a context's end.

    Attributes:
        recent: the last that the model has read, which tell how the next are spelt.
        unread: those that it has yet to read.
        text: the text after them, if more text may still join it.
    """

    recent: tuple[int, ...] = ()
    unread: tuple[int, ...] = ()
    text: OpenText | None = None


def write(path: str | os.PathLike, reader: Reader, place: Place, tokenizer: str | None) -> None:
    file = storage.resolve(path)
    reader.make_room(0)
    arrays = {name: whole(x) for name, x in _named(reader.state, reader.logits).items()}
    note = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "model": to_fields(reader.model.config),
        "weights": _weights_checksum(reader),
        "mixers": _own_mixers(reader),
        "tokenizer": tokenizer,
        "arrays": _arrays_checksum(arrays),
        **{key: getattr(reader, key) for key in ("length", "room", "max_length")},
        **place._asdict(),
    }
    note["seal"] = storage.seal(note, "seal")

    def store() -> None:
        claim(file)
        storage.write_atomically(file, safetensors.numpy.save(arrays, {NOTE: json.dumps(note)}))

    hosts.on_first(store)


def claim(path: str | os.PathLike) -> None:
    """Raises unless a context can be saved there."""
    if (file := storage.resolve(path)).exists() and not _is_context(file):
        raise UserError(f"{file} is there already, and is not a saved context; use a new name")
    file.parent.mkdir(parents=True, exist_ok=True)


def read(path: str | os.PathLike, reader: Reader) -> tuple[Place, str | None]:
    """Fills a new `reader`, and gives the place and the fingerprint of its tokenizer."""
    if not (file := storage.resolve(path)).exists() or file.is_dir():
        raise storage.missing("no saved context at", path)
    note = _note(opened := Safetensors(file))
    storage.check_format(note, path, FORMAT, FORMAT_VERSION)
    if note.get("seal") != storage.seal(note, "seal"):
        raise UserError(f"{path} is damaged; feed the text again")
    _check_model(note, reader, path)
    arrays = {name: tensor.read() for name, tensor in opened.tensors().items()}
    if _arrays_checksum(arrays) != note["arrays"]:
        raise UserError(f"{path} is damaged; feed the text again")

    reader.max_length = note["room"]
    reader.make_room(0)
    empty, structure = _named(reader.state, None), jax.tree.structure(reader.state)
    if any(name not in arrays or arrays[name].shape != x.shape for name, x in empty.items()):
        raise UserError(
            f"the state in {path} does not fit this model's mixers; feed the text again"
        )
    reader.state = jax.tree.unflatten(
        structure, [_placed(arrays[name], x) for name, x in empty.items()]
    )
    reader.logits, reader.length, reader.max_length = (
        arrays.get("logits"),
        note["length"],
        note["max_length"],
    )
    text = note["text"] and OpenText(note["text"][0], *map(tuple, note["text"][1:]))
    return Place(tuple(note["recent"]), tuple(note["unread"]), text), note["tokenizer"]


def _check_model(note: dict[str, Any], reader: Reader, path: object) -> None:
    ours = reader.model.config
    # A stranger's file must not choose what this process imports.
    theirs = from_fields(ModelConfig, migrations.model(note["model"]), "model.", may_import=False)
    found = list(differences(theirs, ours))
    if theirs.dtype != ours.dtype:
        found.append(f"the model has dtype={theirs.dtype}")
    stored = note.get("mixers", {})  # Version 1 has none.
    for name, now in _own_mixers(reader).items() if stored else ():
        if name in stored and not probes_agree(stored[name], now):
            found.append(f"the {name} gave other values")
    if found or note["weights"] != _weights_checksum(reader):
        how = f"there, {found[0]}" if found else "its weights differ"
        raise UserError(f"{path} was saved from another model: {how}; load it with that one")


def _own_mixers(reader: Reader) -> dict[str, Any]:
    with jax.set_mesh(None):
        return hosts.from_first(lambda: probes.of_trained_layers(reader.model.config))


def _note(file: Safetensors) -> Any:
    try:
        return json.loads(file.metadata().get(NOTE, "{}"))
    except json.JSONDecodeError:
        return {}


def _is_context(file: Any) -> bool:
    try:
        return not file.is_dir() and NOTE in Safetensors(file).metadata()
    except UserError:
        return False


def _named(state: Any, logits: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    named = {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}
    return named if logits is None else named | {"logits": logits}


def _placed(array: np.ndarray, like: jax.Array) -> jax.Array:
    # A copy, since the next step writes into it.
    return jax.make_array_from_callback(like.shape, like.sharding, lambda at: np.array(array[at]))


def _weights_checksum(reader: Reader) -> int:
    return fingerprint({"weights": weights_of(reader.model)})


def _arrays_checksum(arrays: dict[str, np.ndarray]) -> int:
    return storage.seal({name: zlib.crc32(x.tobytes()) for name, x in arrays.items()}, "")
