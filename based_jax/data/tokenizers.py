"""Text to token ids and back."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from etils import epath

from based_jax import storage
from based_jax.data.text_files import whole_text
from based_jax.hub import download
from pallas_kernels.errors import UserError

FILE_NAME = "tokenizer.json"
END_OF_TEXT_SPELLINGS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
NOT_DNA = re.compile(r"[^ACGTUNRYSWKMBDHV \t\r\n]", re.IGNORECASE | re.ASCII)


class Tokenizer(Protocol):
    """Text that spells a special token is encoded as ordinary text."""

    vocab_size: int
    eos_id: int
    """Follows every document."""
    bos_id: int | None
    """The start token, if there is one. Others' token files may put it before every document."""
    unscored_id: int | None
    """A token that is read but never predicted, if there is one."""

    def encode(self, text: str) -> list[int]: ...

    def encode_prompt(self, text: str) -> list[int]:
        """`encode`, after the start token if the model expects one. Never empty."""
        ...

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]: ...

    def decode(self, ids: Iterable[int]) -> str: ...

    def to_json(self) -> str: ...


class ByteTokenizer:
    """UTF-8 bytes, with id 256 for the end of a document."""

    vocab_size, eos_id = 257, 256
    bos_id: int | None = None
    unscored_id: int | None = None

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_prompt(self, text: str) -> list[int]:
        return self.encode(text) or [self.eos_id]

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(int(i) for i in ids if i < self.eos_id).decode(errors="replace")

    def to_json(self) -> str:
        return json.dumps({"builtin": "bytes"})


class DnaTokenizer(ByteTokenizer):
    """A, C, G and T are 0 to 3 in either case. N and the other ambiguous letters are 4."""

    vocab_size, eos_id = 6, 5
    unscored_id: int | None = 4
    _IDS = bytes.maketrans(b"ACGTUNRYSWKMBDHV", bytes([0, 1, 2, 3, 3, *[4] * 11]))

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0].tolist()

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        if stray := next(filter(None, map(NOT_DNA.search, texts)), None):
            raise UserError(f"{stray[0]!r} is not a base; the dna tokenizer reads FASTA or bases")
        letters = (text.encode().upper().translate(self._IDS, b" \t\r\n") for text in texts)
        return [np.frombuffer(ids, np.uint8) for ids in letters]

    def decode(self, ids: Iterable[int]) -> str:
        return "".join("ACGTN"[i] for i in ids if i < self.eos_id)

    def to_json(self) -> str:
        return json.dumps({"builtin": "dna"})


class LibraryTokenizer:
    """Any tokenizer.json of the `tokenizers` library."""

    unscored_id: int | None = None

    def __init__(self, definition: str, source: object) -> None:
        try:
            self._tokenizer, self._plain = compile_definition(definition)
        except Exception as error:  # The library raises the base class.
            raise UserError(f"{source} is not a tokenizer.json: {error}") from None
        vocabulary = self._tokenizer.get_vocab()
        ends = [vocabulary[word] for word in END_OF_TEXT_SPELLINGS if word in vocabulary]
        if not ends:
            raise UserError(f"{source} has no token to end a document; add <|endoftext|> to it")
        self.vocab_size, self.eos_id = max(vocabulary.values()) + 1, ends[0]
        self._definition = definition
        self.bos_id = next((i for i in self._tokenizer.encode("").ids if i != self.eos_id), None)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, **self._plain).ids

    def encode_prompt(self, text: str) -> list[int]:
        frame = self._tokenizer.encode("").ids
        opening = [token for token in frame if token != self.eos_id]
        return opening + self.encode(text) or [self.eos_id]

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        encode = getattr(self._tokenizer, "encode_batch_fast", self._tokenizer.encode_batch)
        encodings = encode(texts, **self._plain)
        if encodings and hasattr(encodings[0], "ids_dlpack"):  # A list costs more than encoding.
            return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def decode(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode([int(i) for i in ids])

    def to_json(self) -> str:
        return self._definition


def compile_definition(definition: str) -> tuple[Any, dict[str, bool]]:
    """The library's tokenizer, and the keywords with which it adds and obeys no special token.

    Its interface changed at 1.0, and `transformers` still needs the older one.
    """
    import tokenizers

    plain = {"add_special_tokens": False}
    fields = json.loads(definition) | {"padding": None, "truncation": None}
    tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(fields))
    if hasattr(tokenizer, "compile"):
        return tokenizer.compile(), plain | {"encode_special_tokens": True}
    tokenizer.encode_special_tokens = True
    return tokenizer, plain


def numerals(count: int) -> Tokenizer:
    """Reads the word `17` as id 17, for ids below `count`. Any other word is id `count`."""
    vocabulary = {str(word): word for word in range(count)} | {"<eos>": count}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<eos>"}
    definition = {"pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model, "version": "1.0"}
    return LibraryTokenizer(json.dumps(definition), "numerals")


BUILTIN = {"bytes": ByteTokenizer, "dna": DnaTokenizer}


def open_tokenizer(name: str | epath.Path) -> Tokenizer:
    """`bytes`, `dna`, `gpt2`, a tokenizer.json, or a folder that holds one."""
    if isinstance(name, str) and name in BUILTIN:
        return BUILTIN[name]()
    path = download("openai-community/gpt2", FILE_NAME) if name == "gpt2" else storage.resolve(name)
    if path is not None and path.is_dir():
        path /= FILE_NAME
    if path is None or not path.exists():
        raise UserError(f"no tokenizer {name}; use {', '.join(BUILTIN)}, gpt2 or a {FILE_NAME}")
    definition = whole_text(path)
    try:
        builtin = BUILTIN.get(json.loads(definition).get("builtin"))
    except (ValueError, AttributeError, TypeError, RecursionError):
        raise UserError(f"{path} is not a {FILE_NAME}: it holds no JSON object") from None
    return builtin() if builtin else LibraryTokenizer(definition, path)


def fingerprint(tokenizer: Tokenizer) -> str:
    """Equal for equal definitions, wherever they are stored."""
    canonical = json.dumps(json.loads(tokenizer.to_json()), sort_keys=True)
    return hashlib.sha256(canonical.encode()).hexdigest()[:16]
