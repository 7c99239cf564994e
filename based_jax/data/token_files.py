"""Runs of token ids on disk or in object storage, read where they lie."""

import bisect
import functools
import itertools
import os
import struct
import zlib
from collections.abc import Sequence
from typing import Any, Protocol

import fsspec
import numpy as np
from etils import epath

from based_jax import storage
from pallas_kernels.errors import UserError


class TokenSource(Protocol):
    """Documents laid end to end."""

    def __len__(self) -> int: ...

    def tokens(self, start: int, stop: int) -> np.ndarray:
        """The ids in [start, stop)."""
        ...

    def starts(self, start: int, stop: int) -> np.ndarray:
        """Whether each of those begins a document."""
        ...

    def fingerprint(self) -> str:
        """Changes when the tokens do."""
        ...


class ArrayFile:
    """Part of a file as an array: memory-mapped on a disk, by ranged reads elsewhere."""

    def __init__(self, path: epath.Path, dtype: Any, count: int, offset: int = 0) -> None:
        self.path, self.dtype, self.count, self.offset = path, np.dtype(dtype), count, offset

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> int:
        if not 0 <= index < self.count:
            raise UserError(f"{self.path} is damaged: it points past its own end; rebuild it")
        return int(self.read(index, index + 1)[0])

    def read(self, start: int, stop: int) -> np.ndarray:
        stop = min(stop, self.count)
        if start >= stop:
            return np.zeros(0, self.dtype)
        first, last = (self.offset + index * self.dtype.itemsize for index in (start, stop))
        if storage.is_remote(self.path):
            filesystem, inner = fsspec.url_to_fs(os.fspath(self.path))
            data = filesystem.cat_file(inner, first, last)
        else:
            data = _mapped(os.fspath(self.path), self)[first:last].tobytes()
        if len(data) != last - first:
            raise UserError(f"{self.path} is shorter than it should be; fetch or prepare it again")
        return np.frombuffer(data, self.dtype)


@functools.lru_cache(256)  # Each map holds a file descriptor.
def _mapped(path: str, owner: ArrayFile) -> np.ndarray:
    return np.memmap(path, np.uint8, "r") if os.path.getsize(path) else np.zeros(0, np.uint8)


class TokenFile:
    """One array of ids. Documents start at sorted `offsets`, or else after each `eos_id`."""

    def __init__(self, ids: ArrayFile, offsets: Any = None, eos_id: int | None = None) -> None:
        self._ids, self._offsets, self._eos_id = ids, offsets, eos_id

    def __len__(self) -> int:
        return len(self._ids)

    def tokens(self, start: int, stop: int) -> np.ndarray:
        return self._ids.read(start, stop)

    def starts(self, start: int, stop: int) -> np.ndarray:
        if self._offsets is None:
            follows_end = self.tokens(max(start - 1, 0), stop - 1) == self._eos_id
            return np.insert(follows_end, 0, True) if start == 0 else follows_end
        marks = np.zeros(stop - start, bool)
        for index in range(bisect.bisect_left(self._offsets, start), len(self._offsets)):
            offset = self._offsets[index]
            if not start <= offset < stop:
                break
            marks[offset - start] = True
        return marks

    def fingerprint(self) -> str:
        """Of the length and 64 samples: reading a terabyte at every start would not do."""
        places = np.linspace(0, max(0, len(self) - 2048), 64).astype(np.int64).tolist()
        samples = b"".join(self.tokens(at, at + 2048).tobytes() for at in places)
        return f"{len(self)}:{zlib.crc32(samples):08x}"


class Joined:
    """Sources one after another."""

    def __init__(self, parts: Sequence[TokenSource], fingerprint: str | None = None) -> None:
        self._parts, self._fingerprint = parts, fingerprint
        self._edges = [0, *itertools.accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._edges[-1]

    def tokens(self, start: int, stop: int) -> np.ndarray:
        spans = [part.tokens(a, b) for part, a, b in self._spans(start, stop)]
        return np.concatenate([np.zeros(0, np.int64), *spans])

    def starts(self, start: int, stop: int) -> np.ndarray:
        spans = [part.starts(a, b) for part, a, b in self._spans(start, stop)]
        return np.concatenate([np.zeros(0, bool), *spans])

    def fingerprint(self) -> str:
        return self._fingerprint or "+".join(part.fingerprint() for part in self._parts)

    def _spans(self, start: int, stop: int) -> list[tuple[TokenSource, int, int]]:
        first = bisect.bisect_right(self._edges, start) - 1
        last = min(bisect.bisect_left(self._edges, stop), len(self._parts))
        return [
            (self._parts[i], max(start - edge, 0), min(stop - edge, len(self._parts[i])))
            for i, edge in enumerate(self._edges[first:last], first)
        ]


# For each magic number of llm.c, its version and its ids' type.
_LLM_C, _LLM_C_HEADER_BYTES = {20240520: (1, "<u2"), 20240801: (7, "<u4")}, 1024


def open_nanogpt(path: epath.Path, eos_id: int, vocab_size: int) -> TokenFile:
    """Bare 16-bit ids, or 16- or 32-bit ones behind llm.c's header."""
    size = path.stat().length
    magic, version, count = ArrayFile(path, "<i4", 3).read(0, 3).tolist() if size >= 12 else [0] * 3
    if magic in _LLM_C:
        ids = ArrayFile(path, _LLM_C[magic][1], count, _LLM_C_HEADER_BYTES)
        if version != _LLM_C[magic][0] or count < 0:
            raise UserError(f"{path} has a header of llm.c's that is damaged or too new")
    elif vocab_size > 1 << 16:
        raise UserError(
            f"{path} is read as 16-bit ids, too few for this tokenizer; prepare its text"
        )
    else:
        ids = ArrayFile(path, "<u2", size // 2)
    if size != ids.offset + len(ids) * ids.dtype.itemsize:
        raise UserError(f"{path} is not a whole file of token ids; fetch it again")
    return TokenFile(ids, eos_id=eos_id)


_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class _MegatronOffsets:
    """Each document's first token, found through its first sequence without reading the rest."""

    def __init__(self, firsts: ArrayFile, pointers: ArrayFile, ids: ArrayFile) -> None:
        self._firsts, self._pointers, self._ids = firsts, pointers, ids

    def __len__(self) -> int:
        return len(self._firsts)

    def __getitem__(self, document: int) -> int:
        sequence = self._firsts[document]
        if sequence == len(self._pointers):
            return len(self._ids)
        return self._pointers[sequence] // self._ids.dtype.itemsize


def open_megatron(index: epath.Path) -> TokenFile:
    """A Megatron or GPT-NeoX pair of .idx and .bin."""
    data, offset = index.with_suffix(".bin"), _MEGATRON_HEADER.size
    if not data.exists():
        raise UserError(f"{index} has no {data.name} beside it; fetch that too")
    header = ArrayFile(index, "u1", offset).read(0, offset).tobytes()
    magic, version, code, sequences, documents = _MEGATRON_HEADER.unpack(header)
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
        raise UserError(f"{index} is not a version 1 MMIDIDX index of integers; rebuild it")
    if not sequences or index.stat().length < offset + 12 * sequences + 8 * documents:
        raise UserError(f"{index} is empty or cut short; fetch it again")
    lengths = ArrayFile(index, "<i4", sequences, offset)
    pointers = ArrayFile(index, "<i8", sequences, offset + 4 * sequences)
    firsts = ArrayFile(index, "<i8", documents, offset + 12 * sequences)
    dtype, size = np.dtype(_MEGATRON_TYPES[code]), data.stat().length
    if pointers[0] or pointers[sequences - 1] + lengths[sequences - 1] * dtype.itemsize != size:
        raise UserError(f"{data} is not the size that {index.name} gives; fetch both again")
    ids = ArrayFile(data, dtype, size // dtype.itemsize)
    return TokenFile(ids, _MegatronOffsets(firsts, pointers, ids))
