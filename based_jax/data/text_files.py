"""Text files as people save them: compressed or not, in UTF-8, or UTF-16 or 32 with a mark."""

import codecs
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import IO, Any

import zstandard
from etils import epath

from based_jax.data.binary_files import HEAD_BYTES, refuse_known_kind
from based_jax.data.bucket_reads import naming_failures
from pallas_kernels.errors import UserError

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
        raise UserError(f"no file {path}; check the path")
    with path.open("rb") as opened:
        file: Any = opened
        magic, done = file.read(4), 0
        file.seek(0)
        blocks = (
            _zstd_blocks(file) if magic == zstandard.FRAME_HEADER else _plain_blocks(file, magic)
        )
        try:
            for block in blocks:
                progress(file.tell() - done)
                done = file.tell()
                yield block
        except (EOFError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
            raise UserError(f"{path} is cut short or damaged ({error}); fetch it again") from None
    yield b""


def _plain_blocks(file: IO[bytes], magic: bytes) -> Iterator[bytes]:
    reader = gzip.GzipFile(fileobj=file) if magic.startswith(b"\x1f\x8b") else file
    return iter(lambda: reader.read(BLOCK_BYTES), b"")


def _zstd_blocks(file: IO[bytes]) -> Iterator[bytes]:
    """Frame by frame, because the library's own reader ends silently at a truncated one."""
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    frame: Any = None
    pending = b""
    # Small reads bound what one of them can expand to.
    while data := file.read(4096):
        while data:
            frame = frame or decompressor.decompressobj()
            pending, data = pending + frame.decompress(data), b""
            if frame.eof:
                frame, data = None, frame.unused_data
        if len(pending) >= BLOCK_BYTES:
            yield pending
            pending = b""
    if frame is not None:
        raise EOFError("it ends inside a frame")
    if pending:
        yield pending
