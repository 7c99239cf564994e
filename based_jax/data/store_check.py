"""Reads a whole token store, to compare it with the checksums in its manifest."""

import zlib
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from etils import epath
from tqdm import tqdm

from based_jax.data import store, tokenizers
from based_jax.data.bucket_reads import naming_failures
from based_jax.system import storage

BLOCK_BYTES = 1 << 24


class Finding(NamedTuple):
    """What is known of one part of a stored thing."""

    part: str
    status: Literal["sound", "damaged", "unchecked"]
    detail: str = ""


def check_store(path: epath.Path, manifest: dict[str, Any]) -> list[Finding]:
    """Of `manifest`, as read from `path`, and every file that it lists."""
    folder = path.parent
    return [
        _check_manifest(path.name, manifest),
        _check_tokenizer(folder / tokenizers.FILE_NAME, manifest),
        *_check_shards(folder, manifest),
    ]


def _check_manifest(name: str, manifest: dict[str, Any]) -> Finding:
    if manifest["format_version"] == 1 and store.SEAL not in manifest:
        return Finding(name, "unchecked", "version 1 kept no checksum of it")
    if manifest.get(store.SEAL) != storage.seal(manifest, store.SEAL):
        return Finding(name, "damaged", "it does not match its own checksum")
    return Finding(name, "sound")


def _check_tokenizer(path: epath.Path, manifest: dict[str, Any]) -> Finding:
    try:
        content = path.read_bytes()
        if "tokenizer_crc32" in manifest:
            same = zlib.crc32(content) == manifest["tokenizer_crc32"]
        else:
            same = tokenizers.fingerprint(tokenizers.open_tokenizer(path)) == manifest["tokenizer"]
    except FileNotFoundError:
        return Finding(path.name, "damaged", "it is missing")
    except ValueError:
        same = False
    return _compared(path.name, same)


def _check_shards(folder: epath.Path, manifest: dict[str, Any]) -> Iterator[Finding]:
    """Version 1 has one checksum that runs over all the ids, and none of the documents' starts."""
    shards, id_bytes = manifest["shards"], np.dtype(manifest["dtype"]).itemsize
    unsummed = sum("tokens_crc32" not in shard for shard in shards)
    running, explained = 0, False
    for index, shard in enumerate(tqdm(shards, "verifying", unit="shard", delay=2)):
        ids, starts = store.shard_paths(folder, index)
        if fault := _check_size(ids, shard["tokens"] * id_bytes):
            explained = True
            yield fault
        else:
            own = 0
            for block in _blocks(ids):
                own = zlib.crc32(block, own)
                running = zlib.crc32(block, running) if unsummed else 0
            if "tokens_crc32" in shard:
                explained |= own != shard["tokens_crc32"]
                yield _compared(ids.name, own == shard["tokens_crc32"])
        yield _check_size(starts, 8 * shard["documents"]) or _check_starts(starts, shard, index)
    if unsummed:
        name = f"00000.tokens to {unsummed - 1:05}.tokens" if unsummed > 1 else "00000.tokens"
        if explained:
            yield Finding(name, "unchecked", "their one checksum runs over a damaged file too")
        else:
            yield _compared(name, running == manifest["crc32"])


def _check_starts(path: epath.Path, shard: dict[str, int], index: int) -> Finding:
    content = path.read_bytes()
    if "starts_crc32" in shard:
        return _compared(path.name, zlib.crc32(content) == shard["starts_crc32"])
    offsets = np.frombuffer(content, store.OFFSET_TYPE)
    rising = (offsets[1:] > offsets[:-1]).all() and (offsets <= shard["tokens"]).all()
    if not rising or (index == 0 and offsets[:1].any()):
        return Finding(path.name, "damaged", "its offsets are out of order or of range")
    return Finding(
        path.name, "unchecked", "version 1 kept no checksum; its size and order are right"
    )


def _check_size(path: epath.Path, size: int) -> Finding | None:
    try:
        found = path.stat().length
    except FileNotFoundError:
        return Finding(path.name, "damaged", "it is missing")
    if found != size:
        return Finding(path.name, "damaged", f"it has {found:,} bytes, and should have {size:,}")
    return None


def _blocks(path: epath.Path) -> Iterator[bytes]:
    with naming_failures(path), path.open("rb") as file:
        yield from iter(lambda: file.read(BLOCK_BYTES), b"")  # type: ignore[misc]


def _compared(name: str, same: bool) -> Finding:
    return Finding(name, "sound") if same else Finding(name, "damaged", "its checksum differs")


def require_sound(path: epath.Path, manifest: dict[str, Any]) -> None:
    for finding in check_store(path, manifest):
        if finding.status == "damaged":
            raise store.Damaged(
                f"the store {path.parent} is damaged ({finding.part}: {finding.detail}); "
                "restore it from a copy, or delete it and prepare it again"
            )
