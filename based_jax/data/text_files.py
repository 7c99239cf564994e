"""Text files as people save them: compressed or not, in UTF-8, or UTF-16 or 32 with a mark."""

import codecs
import contextlib
import gzip
import io
import re
import sys
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import Any

from etils import epath

from based_jax.data.binary_files import HEAD_BYTES, refuse_known_kind
from based_jax.data.bucket_reads import naming_failures
from based_jax.system import storage
from pallas_kernels.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK_BYTES = 1 << 18
MAX_RECORD_CHARACTERS, MAX_WHOLE_CHARACTERS = 1 << 28, 1 << 30
# A spreadsheet may put a title, or `sep=;`, above the header.
HEADER_WITHIN = 10

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Told how many bytes of the stored file have been read since it was last called.
Progress = Callable[[int], Any]


def no_progress(count: int) -> None:
    pass


def text_blocks(path: epath.Path, progress: Progress = no_progress) -> Generator[str, None, None]:
    """The file's text, a block at a time, with its whitespace untouched."""
    decoder, line, head = None, 1, b""
    with naming_failures(path), contextlib.closing(_byte_blocks(path, progress)) as blocks:
        for block in blocks:
            if decoder is None:
                marks = (name for mark, name in _MARKS.items() if block.startswith(mark))
                encoding, head = next(marks, "utf-8-sig"), block[:HEAD_BYTES]
                decoder = codecs.getincrementaldecoder(encoding)()
            try:
                text = decoder.decode(block, final=not block)
            except UnicodeDecodeError as error:
                refuse_known_kind(path, head)
                line += error.object[: error.start].count(b"\n")
                if encoding == "utf-8-sig" and b"\0" in head:
                    raise _binary(path, 1 + head.count(b"\n", 0, head.index(0))) from None
                name = encoding.removesuffix("-sig").upper()
                raise UserError(f"{path}, line {line}: not {name} text; save it as UTF-8") from None
            if "\0" in text:
                refuse_known_kind(path, head)
                line += text.count("\n", 0, text.index("\0"))
                raise _binary(path, line)
            line += text.count("\n")
            yield text


def _binary(path: epath.Path, line: int) -> UserError:
    return UserError(
        f"{path}, line {line}: a NUL byte, so this is binary, or UTF-16 with no byte-order mark; "
        "leave it out, save such text as UTF-8, or for token ids give --format"
    )


def suffix_of(path: epath.Path) -> str:
    """The kind of file, in lower case, behind any compression."""
    return re.sub(r"\.(b?gz|zstd?)$", "", path.name.lower()).rpartition(".")[2]


def whole_text(path: epath.Path) -> str:
    blocks, size = [], 0
    for block in text_blocks(path):
        blocks.append(block)
        if (size := size + len(block)) > MAX_WHOLE_CHARACTERS:
            raise UserError(f"{path} is over {MAX_WHOLE_CHARACTERS:,} characters; split it")
    return "".join(blocks)


def lines(path: epath.Path, progress: Progress = no_progress) -> Iterator[str]:
    """The lines without their ends, which may be LF, CRLF or CR."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    number, size = 1, 0
    unfinished: list[str] = []
    for block in text_blocks(path, progress):
        *ended, rest = newlines.decode(block).split("\n")
        if ended:
            ended[0] = "".join([*unfinished, ended[0]])
            unfinished, size = [], 0
        yield from ended
        number, size = number + len(ended), size + len(rest)
        unfinished.append(rest)
        if size > MAX_RECORD_CHARACTERS:
            raise UserError(
                f"{path}, line {number}: over {MAX_RECORD_CHARACTERS:,} characters; split it"
            )
    yield "".join(unfinished)


def numbered_lines(path: epath.Path, progress: Progress = no_progress) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, numbered from 1."""
    return ((n, line) for n, line in enumerate(lines(path, progress), 1) if line.strip())


def _byte_blocks(path: epath.Path, progress: Progress) -> Any:
    """Decompressed blocks, and then an empty one."""
    if path.is_dir():
        raise UserError(f"{path} is a folder; give a file")
    if not path.exists():
        raise storage.missing("no file", path)
    with path.open("rb") as opened:
        file: Any = opened
        magic, done = file.read(4), 0
        file.seek(0)
        reader = gzip.GzipFile(fileobj=file) if magic.startswith(b"\x1f\x8b") else file
        if magic == b"\x28\xb5\x2f\xfd":
            reader = zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})
        try:
            while block := reader.read(BLOCK_BYTES):
                progress(file.tell() - done)
                done = file.tell()
                yield block
        except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
            raise UserError(f"{path} is cut short or damaged ({error}); fetch it again") from None
    yield b""
