"""A corpus as one long run of token ids."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np
from etils import epath

from based_jax.data.stdlib import stdlib_documents
from based_jax.data.tokenizers import Tokenizer
from pallas_kernels.errors import UserError


class TokenSource(Protocol):
    """Documents laid end to end."""

    fingerprint: str
    """Changes when the tokens do."""

    def __len__(self) -> int: ...

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The int32 ids in [start, stop), and whether each starts a document."""
        ...


class TokensInMemory:
    """Texts tokenised on the spot, each followed by the end-of-document token."""

    def __init__(self, texts: Iterable[str], tokenizer: Tokenizer) -> None:
        end = np.array([tokenizer.eos_id], np.int32)
        documents = [
            np.append(ids, end) for ids in tokenizer.encode_batch(list(filter(None, texts)))
        ]
        self._tokens = np.concatenate(documents or [end[:0]]).astype(np.int32)
        self._starts = np.zeros(len(self._tokens), bool)
        self._starts[np.cumsum([0, *map(len, documents)])[:-1]] = True
        self.fingerprint = hashlib.sha256(self._tokens.tobytes()).hexdigest()[:16]

    def __len__(self) -> int:
        return len(self._tokens)

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        return self._tokens[start:stop], self._starts[start:stop]


def open_source(paths: Sequence[str], tokenizer: Tokenizer, *, held_out: bool) -> TokenSource:
    """The files at `paths`, or with none, one side of the default corpus."""
    texts = _read_texts(paths) if paths else stdlib_documents(held_out=held_out)
    source = TokensInMemory(texts, tokenizer)
    if not len(source):
        name = ", ".join(paths) or "this Python's standard library"
        raise UserError(f"{name} holds no text; give data that does")
    return source


def _read_texts(paths: Sequence[str]) -> Iterator[str]:
    for path in map(epath.Path, paths):
        if not path.exists():
            raise UserError(f"no data at {path}; check the path")
        if path.is_dir():
            yield from _read_texts(sorted(str(p) for p in path.iterdir() if p.name[0] != "."))
            continue
        try:
            yield path.read_bytes().decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise UserError(f"{path} is not UTF-8 at byte {error.start}; convert it") from None
