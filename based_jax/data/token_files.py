"""Runs of token ids on disk or in object storage, read where they lie."""

import bisect
import functools
import itertools
import os
import threading
import zlib
from collections.abc import Sequence
from typing import Any, Protocol

import fsspec
import numpy as np
from etils import epath

from based_jax.data.bucket_reads import naming_failures, read_each
from based_jax.system import storage
from pallas_kernels.errors import UserError

OFFSETS_AT_ONCE = 1 << 22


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
        self._held: np.ndarray | None = None

    def hold(self) -> None:
        """Keeps a local file mapped, so that it can be read even once it is deleted."""
        self._held = _mapped(os.fspath(self.path), self)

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
            with naming_failures(self.path):
                data = filesystem.cat_file(inner, first, last)
        else:
            whole = _mapped(os.fspath(self.path), self) if self._held is None else self._held
            data = whole[first:last].tobytes()
        if len(data) != last - first:
            raise UserError(f"{self.path} is shorter than it should be; fetch or prepare it again")
        return np.frombuffer(data, self.dtype)

    def fingerprint(self) -> str:
        """Of the length and 64 samples: reading a terabyte at every start would not do."""
        places = np.linspace(0, max(0, len(self) - 2048), 64).astype(np.int64).tolist()
        remote = storage.is_remote(self.path)
        samples = read_each(lambda at: self.read(at, at + 2048).tobytes(), places, remote)
        return f"{len(self)}:{zlib.crc32(b''.join(samples)):08x}"


@functools.lru_cache(256)  # Each map holds a file descriptor.
def _mapped(path: str, owner: ArrayFile) -> np.ndarray:
    return np.memmap(path, np.uint8, "r") if os.path.getsize(path) else np.zeros(0, np.uint8)


class Offsets(Protocol):
    """Where each document starts, in order."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> int: ...

    def read(self, start: int, stop: int) -> np.ndarray: ...


class _TokenFile:
    def __init__(self, ids: ArrayFile) -> None:
        self._ids, self._remote = ids, storage.is_remote(ids.path)

    def __len__(self) -> int:
        return len(self._ids)

    def tokens(self, start: int, stop: int) -> np.ndarray:
        return self._ids.read(start, stop)

    def fingerprint(self) -> str:
        return self._ids.fingerprint()


class IndexedTokens(_TokenFile):
    """One array of ids, whose documents start at `offsets`."""

    def __init__(self, ids: ArrayFile, offsets: Offsets) -> None:
        super().__init__(ids)
        self._offsets, self._lock = offsets, threading.Lock()
        self._fetched: np.ndarray | None = None

    def starts(self, start: int, stop: int) -> np.ndarray:
        offsets: Any = self._all_offsets() if self._remote else self._offsets
        first, last = (bisect.bisect_left(offsets, place) for place in (start, stop))
        inside = offsets[first:last] if self._remote else offsets.read(first, last)
        marks = np.zeros(stop - start, bool)
        marks[inside[(start <= inside) & (inside < stop)].astype(np.int64) - start] = True
        return marks

    def _all_offsets(self) -> np.ndarray:
        """Fetched once, since a search in a bucket would take some twenty requests."""
        with self._lock:
            if self._fetched is None:
                offsets = np.empty(len(self._offsets), np.min_scalar_type(len(self)))
                for at in range(0, len(offsets), OFFSETS_AT_ONCE):
                    offsets[at : at + OFFSETS_AT_ONCE] = self._offsets.read(
                        at, at + OFFSETS_AT_ONCE
                    )
                self._fetched = offsets
            return self._fetched


class MarkedTokens(_TokenFile):
    """One array of ids. Documents start after each `eos_id`, or a `bos_id` that follows none."""

    def __init__(self, ids: ArrayFile, eos_id: int, bos_id: int | None = None) -> None:
        super().__init__(ids)
        self._eos_id, self._bos_id = eos_id, bos_id
        # A row's starts are asked for right after its tokens, and one read serves both.
        self._last = threading.local()

    def tokens(self, start: int, stop: int) -> np.ndarray:
        first = max(start - 2, 0)
        self._last.read = first, ids = first, self._ids.read(first, stop)
        return ids[start - first :]

    def starts(self, start: int, stop: int) -> np.ndarray:
        first, ids = getattr(self._last, "read", (0, np.zeros(0)))
        if first > max(start - 2, 0) or first + len(ids) < stop:
            self.tokens(start, stop)
            first, ids = self._last.read
        closes = ids == self._eos_id
        if self._bos_id is not None:
            closes = closes | ((ids == self._bos_id) & ~np.insert(closes[:-1], 0, False))
        return np.insert(closes, 0, True)[start - first : stop - first]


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
