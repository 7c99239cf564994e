"""Other projects' token files: nanoGPT's, llm.c's and Megatron's."""

import struct

import numpy as np
from etils import epath

from based_jax.data.binary_files import HEAD_BYTES, refuse_known_kind
from based_jax.data.token_files import ArrayFile, IndexedTokens, MarkedTokens
from based_jax.data.tokenizers import Tokenizer
from based_jax.system import terminal
from pallas_kernels.errors import UserError

SAMPLE_BYTES = 1 << 16
_LLM_C_LLAMA = 20240801
# For each magic number of llm.c, its version and its ids' type.
_LLM_C, _LLM_C_HEADER_BYTES = {20240520: (1, "<u2"), _LLM_C_LLAMA: (7, "<u4")}, 1024


def open_nanogpt(path: epath.Path, tokenizer: Tokenizer, dtype: str | None = None) -> MarkedTokens:
    """Ids behind llm.c's header, or else bare ones of `dtype`, by default 16 bits."""
    size = path.stat().length
    head = ArrayFile(path, "u1", size).read(0, SAMPLE_BYTES).tobytes()
    magic, version, count = struct.unpack("<3i", head[:12]) if size >= 12 else (0, 0, 0)
    if magic in _LLM_C:
        ids = ArrayFile(path, _LLM_C[magic][1], count, _LLM_C_HEADER_BYTES)
        if version != _LLM_C[magic][0] or count < 0:
            raise UserError(f"{path} has a header of llm.c's that is damaged or too new")
    else:
        if dtype is None or path.suffix != ".bin":
            refuse_known_kind(path, head[:HEAD_BYTES])
        _check_width(path, head, dtype, tokenizer.vocab_size)
        ids = ArrayFile(path, dtype or "<u2", size // np.dtype(dtype or "<u2").itemsize)
    if size != ids.offset + len(ids) * ids.dtype.itemsize:
        raise UserError(f"{path} is not a whole file of token ids; fetch it again")
    # Some chat models' start token opens every turn, and so marks no document.
    opens = magic == _LLM_C_LLAMA or tokenizer.encode_prompt("a")[0] == tokenizer.bos_id
    return MarkedTokens(ids, tokenizer.eos_id, tokenizer.bos_id if opens else None)


def _check_width(path: epath.Path, head: bytes, dtype: str | None, vocab_size: int) -> None:
    """Ids that are wider than they are taken for come apart into an id and zeros."""
    bits = taken = 8 * np.dtype(dtype or "<u2").itemsize
    while bits < 64 and _every_second_is_zero(head, bits):
        bits *= 2
    if bits > taken:
        found = f"read as {taken}-bit ids, every second id of {path} is 0"
        if dtype is None:
            raise UserError(
                f"{found}; give --format=uint{bits}, or --format=uint16 if that is truly so"
            )
        terminal.warn_once(f"{found}; --format=uint{bits} may be meant.")
    elif dtype is None and vocab_size > 1 << 16:
        raise UserError(
            f"{path} is read as 16-bit ids, too few for this tokenizer; give its --format, "
            "such as uint32"
        )


def _every_second_is_zero(head: bytes, bits: int) -> bool:
    pairs = np.frombuffer(head, f"<u{bits // 8}", len(head) // (bits // 4) * 2).reshape(-1, 2)
    return len(pairs) >= 4 and pairs[:, 0].any() != pairs[:, 1].any()


_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class _MegatronOffsets:
    """Each document's first token, found through its first sequence without reading the rest."""

    def __init__(self, firsts: ArrayFile, pointers: ArrayFile, ids: ArrayFile) -> None:
        self._firsts, self._pointers, self._ids = firsts, pointers, ids

    def __len__(self) -> int:
        return len(self._firsts)

    def __getitem__(self, document: int) -> int:
        return int(self.read(document, document + 1)[0])

    def read(self, start: int, stop: int) -> np.ndarray:
        sequences, count = self._firsts.read(start, stop), len(self._pointers)
        if not sequences.size:
            return sequences
        first, last = int(sequences.min()), int(sequences.max())
        if first < 0 or last > count:
            raise UserError(
                f"{self._firsts.path} is damaged: it points past its own end; rebuild it"
            )
        offsets = self._pointers.read(first, last + 1) // self._ids.dtype.itemsize
        return np.append(offsets, len(self._ids))[sequences - first]


def open_megatron(index: epath.Path) -> IndexedTokens:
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
    return IndexedTokens(ids, _MegatronOffsets(firsts, pointers, ids))
