"""Tokenises a corpus into a token store, in flat memory, and resumes where it stopped."""

import collections
import contextlib
import functools
import hashlib
import itertools
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any, NamedTuple

import numpy as np
from etils import epath
from tqdm import tqdm

from based_jax.config.schema import Format
from based_jax.data import corpus, formats, listing, store, store_check, tokenizers
from based_jax.data.fasta import Regions
from based_jax.data.pieces import pieces
from based_jax.data.text_files import Progress
from based_jax.system import storage
from based_jax.system.locking import LOCK_FILE, sole_writer
from pallas_kernels.errors import UserError

SHARD_TOKENS = 1 << 27
# Enough for the tokenizer to spread over every core.
BATCH_CHARACTERS = (os.cpu_count() or 1) << 19
BATCH_PIECES = 1 << 14
Reader = Callable[..., Iterator[Iterable[str]]]


class _Piece(NamedTuple):
    text: str
    opens: bool
    closes: bool
    after: tuple[int, int]  # Where to go on from: a file, and how many of its pieces to skip.


def prepare(
    files: Sequence[epath.Path],
    folder: epath.Path,
    tokenizer: tokenizers.Tokenizer,
    *,
    text_field: str = "text",
    format: Format = "auto",
    regions: Regions | None = None,
    shard_tokens: int = SHARD_TOKENS,
    wait: bool = False,
) -> dict[str, int]:
    """Checks what there is of the store, writes the rest, and returns its counts.

    With `wait`, a second process waits for the first rather than being refused.
    """
    identity = {
        "tokenizer": tokenizers.fingerprint(tokenizer),
        "inputs": inputs_fingerprint(files, text_field, format)
        + (regions.fingerprint() if regions else ""),
    }
    folder.mkdir(parents=True, exist_ok=True)
    finished, unfinished = folder / store.MANIFEST, folder / store.PROGRESS
    with sole_writer(folder, wait=wait):
        manifest: dict[str, Any]
        if finished.exists() or unfinished.exists():
            begun = finished if finished.exists() else unfinished
            manifest = store.read_manifest(begun)
            tokenizer = tokenizers.as_stored(tokenizer, manifest["tokenizer"], folder)
            identity["tokenizer"] = tokenizers.fingerprint(tokenizer)
            if name := next((key for key in identity if manifest[key] != identity[key]), None):
                raise UserError(
                    f"{folder} was begun with other {name}; delete it, or use a new one"
                )
            if manifest["shards"]:
                store_check.require_sound(begun, manifest)
        elif any(
            n != LOCK_FILE and not n.endswith(storage.PARTIAL_SUFFIX)
            for n in listing.entries(folder)
        ):
            raise UserError(f"{folder} holds other files; use a new folder")
        else:
            manifest = identity | {"dtype": store.token_type(tokenizer), "crc32": 0}
            manifest |= {"empty_documents": 0, "shards": [], "next": [0, 0]}

        if not finished.exists():
            if not manifest["shards"]:
                definition = tokenizer.to_json().encode()
                manifest["tokenizer_crc32"] = zlib.crc32(definition)
                store.write_manifest(unfinished, manifest)
                storage.write_atomically(folder / tokenizers.FILE_NAME, definition)
            try:
                read = functools.partial(
                    corpus.documents, field=text_field, regions=regions, format=format
                )
                _fill(folder, manifest, files, tokenizer, read, shard_tokens)
            except UserError:
                if not manifest["shards"]:  # Nothing to keep, and the mend changes the inputs.
                    for path in (
                        *store.shard_paths(folder, 0),
                        folder / tokenizers.FILE_NAME,
                        unfinished,
                    ):
                        path.unlink(missing_ok=True)
                raise
            del manifest["next"]
            store.write_manifest(finished, manifest)
        unfinished.unlink(missing_ok=True)
    totals = {
        key: sum(shard[key] for shard in manifest["shards"]) for key in ("documents", "tokens")
    }
    return totals | {
        "empty_documents": manifest["empty_documents"],
        "shards": len(manifest["shards"]),
    }


def inputs_fingerprint(
    files: Sequence[epath.Path], text_field: str, format: Format = "auto"
) -> str:
    """Of the files' names, sizes and times: enough to tell that they have not been touched."""

    def describe(path: epath.Path) -> tuple:
        if storage.is_remote(path):
            return str(path), (stat := path.stat()).length, stat.mtime
        return str(path), (local := os.stat(path)).st_size, local.st_mtime_ns

    # A format that only confirms the names changes nothing, so such a store still resumes.
    named = [format] * any(formats.format_of(f, format) != formats.format_of(f) for f in files)
    return hashlib.sha256(repr((text_field, *map(describe, files), *named)).encode()).hexdigest()[
        :16
    ]


def _fill(
    folder: epath.Path,
    manifest: dict[str, Any],
    files: Sequence[epath.Path],
    tokenizer: tokenizers.Tokenizer,
    read: Reader,
    shard_tokens: int,
) -> None:
    """Writes shard after shard, recording each in `manifest` once it is safely stored."""
    sizes, (first, skip) = [file.stat().length for file in files], manifest["next"]
    bar = tqdm(
        None,
        "tokenising",
        sum(sizes),
        initial=sum(sizes[:first]),
        unit="B",
        unit_scale=True,
        delay=1,
    )
    source = _read(files, first, skip, tokenizer, read, bar.update)
    end = np.array([tokenizer.eos_id], manifest["dtype"]).tobytes()
    with bar, contextlib.closing(_encode(source, tokenizer)) as encoded:
        for head in encoded:
            shard = {"tokens": 0, "documents": 0, "tokens_crc32": 0, "starts_crc32": 0}
            ids_path, starts_path = store.shard_paths(folder, len(manifest["shards"]))
            with _durable(ids_path) as ids_file, _durable(starts_path) as starts_file:
                for piece, ids in itertools.chain([head], encoded):
                    if piece.opens and piece.closes and not piece.text:
                        manifest["empty_documents"] += 1
                        continue
                    if piece.opens:
                        starts_file.write(offset := shard["tokens"].to_bytes(8, "little"))
                        shard["starts_crc32"] = zlib.crc32(offset, shard["starts_crc32"])
                    data = ids.astype(manifest["dtype"]).tobytes() + piece.closes * end
                    ids_file.write(data)
                    manifest["crc32"] = zlib.crc32(data, manifest["crc32"])
                    shard["tokens_crc32"] = zlib.crc32(data, shard["tokens_crc32"])
                    shard["documents"] += piece.opens
                    shard["tokens"] += len(ids) + piece.closes
                    if shard["tokens"] >= shard_tokens:
                        break
            if not shard["tokens"] and not manifest["shards"]:
                break
            manifest["shards"].append(shard)
            manifest["next"] = piece.after
            store.write_manifest(folder / store.PROGRESS, manifest)
    if not manifest["shards"]:
        raise UserError(f"{', '.join(map(str, files[:3]))} holds no text; give data that does")


def _read(
    files: Sequence[epath.Path],
    first: int,
    skip: int,
    tokenizer: tokenizers.Tokenizer,
    read: Reader,
    progress: Progress,
) -> Iterator[_Piece]:
    for index in range(first, len(files)):
        count = 0
        for blocks in read(files[index], progress=progress):
            for number, (text, closes) in enumerate(pieces(blocks, tokenizer)):
                count += 1
                if index > first or count > skip:
                    yield _Piece(text, number == 0, closes, (index, count))


def _encode(source: Iterable[_Piece], tokenizer: tokenizers.Tokenizer) -> Any:
    """Each piece with its ids, in order. The tokenizer works while this thread reads and writes."""
    running: collections.deque[tuple[list[_Piece], Future]] = collections.deque()
    with ThreadPoolExecutor(2) as pool:
        for batch in _batches(source):
            running.append((batch, pool.submit(tokenizer.encode_batch, [p.text for p in batch])))
            if len(running) > 2:
                batch, ids = running.popleft()
                yield from zip(batch, ids.result(), strict=True)
        for batch, ids in running:
            yield from zip(batch, ids.result(), strict=True)


def _batches(source: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch, size = [], 0
    for piece in source:
        batch.append(piece)
        size += len(piece.text)
        if size >= BATCH_CHARACTERS or len(batch) >= BATCH_PIECES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


@contextlib.contextmanager
def _durable(path: epath.Path) -> Iterator[IO[bytes]]:
    if storage.is_remote(path):
        with path.open("wb") as remote:
            yield remote  # type: ignore[misc]
        return
    with open(path, "wb", buffering=1 << 20) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
