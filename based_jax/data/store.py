"""The token store that `based prepare` writes.

tokens.json      the manifest, written last: a store without it is unfinished
tokenizer.json   the tokenizer
00000.tokens     a shard's ids, little-endian, in the manifest's type
00000.starts     the offset in that shard of each document that starts there, as uint64

Version 2 added a CRC-32 of each file. A store that version 1 began lacks them for its first shards.
"""

from typing import Any

import numpy as np
from etils import epath

from based_jax.data import tokenizers
from based_jax.data.token_files import ArrayFile, IndexedTokens, Joined
from based_jax.system import storage
from pallas_kernels.errors import UserError

FORMAT, FORMAT_VERSION = "based-jax token store", 2
MANIFEST, PROGRESS = "tokens.json", "tokens.unfinished.json"
OFFSET_TYPE = "<u8"
SEAL = "manifest_crc32"


class Damaged(UserError):
    """A store's files are not what was written."""


def shard_paths(folder: epath.Path, index: int) -> tuple[epath.Path, epath.Path]:
    return folder / f"{index:05}.tokens", folder / f"{index:05}.starts"


def write_manifest(path: epath.Path, fields: dict[str, Any]) -> None:
    fields = fields | {"format": FORMAT, "format_version": FORMAT_VERSION}
    storage.write_manifest(
        path, FORMAT, FORMAT_VERSION, fields | {SEAL: storage.seal(fields, SEAL)}
    )


def read_manifest(path: epath.Path) -> dict[str, Any]:
    if not storage.is_manifest(path, FORMAT):
        raise Damaged(f"{path} is damaged, or not a token store's; restore it, or use a new folder")
    manifest = storage.read_manifest(path, FORMAT, FORMAT_VERSION)
    shards = manifest.get("shards")
    sound = (
        manifest.get("dtype") in ("<u2", "<u4")
        and {"tokenizer", "inputs", "crc32", "empty_documents"} <= manifest.keys()
        and isinstance(shards, list)
        and all(isinstance(shard, dict) for shard in shards)
        and all(
            type(shard.get(key)) is int and 0 <= shard[key] < 1 << 48
            for shard in shards
            for key in ("tokens", "documents")
        )
    )
    if not sound:
        raise Damaged(f"{path} is damaged; prepare the store again, in a new folder")
    return manifest


def open_store(folder: epath.Path, tokenizer: tokenizers.Tokenizer, hold: bool = False) -> Joined:
    """Reads only the manifest. With `hold`, the shards stay readable if they are deleted."""
    if not (folder / MANIFEST).exists():
        raise UserError(f"the store {folder} is unfinished; run its `based prepare` again")
    manifest = read_manifest(folder / MANIFEST)
    tokenizer = tokenizers.as_stored(tokenizer, manifest["tokenizer"], folder)
    if manifest["tokenizer"] != tokenizers.fingerprint(tokenizer):
        raise UserError(
            f"{folder} was prepared with another tokenizer; prepare it with this one, "
            f"or train with --set data.tokenizer={folder}"
        )
    shards = []
    for index, shard in enumerate(manifest["shards"]):
        ids_path, starts_path = shard_paths(folder, index)
        ids = ArrayFile(ids_path, manifest["dtype"], shard["tokens"])
        starts = ArrayFile(starts_path, OFFSET_TYPE, shard["documents"])
        if not storage.is_remote(folder):  # Cheap here, and better now than hours into a run.
            _check_size(ids)
            _check_size(starts)
        if hold:
            ids.hold()
            starts.hold()
        shards.append(IndexedTokens(ids, starts))
    return Joined(shards, f"{sum(map(len, shards))}:{manifest['crc32']}")


def token_type(tokenizer: tokenizers.Tokenizer) -> str:
    return "<u2" if tokenizer.vocab_size <= 1 + np.iinfo(np.uint16).max else "<u4"


def _check_size(array: ArrayFile) -> None:
    if not array.path.exists() or array.path.stat().length != len(array) * array.dtype.itemsize:
        raise UserError(f"{array.path} is missing or the wrong size; prepare the store again")
