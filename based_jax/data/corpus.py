"""From files to documents. A text file is one document; other kinds have one a record."""

import glob
import os
from collections.abc import Iterable, Iterator, Sequence

import fsspec
from etils import epath

from based_jax import storage
from based_jax.data import fasta, records
from based_jax.data.text_files import Progress, suffix_of, text_blocks
from pallas_kernels.errors import UserError

STORE_MANIFEST, STORE_PROGRESS = "tokens.json", "tokens.unfinished.json"


def expand(patterns: Sequence[str]) -> list[epath.Path]:
    """The files that paths, folders and globs name, in sorted order. A token store stays whole."""
    paths = []
    for pattern in patterns:
        path = storage.resolve(pattern)
        megatron = path.with_name(path.name + ".idx")
        matches = [path] if path.exists() else [megatron] if megatron.exists() else _glob(path)
        if not matches:
            raise UserError(f"no data at {pattern}; check the path")
        files = [file for match in matches for file in _walk(match)]
        if not files:
            raise UserError(f"{pattern} holds no text; give data that does")
        paths += files
    return paths


def documents(
    path: epath.Path, field: str, progress: Progress, regions: fasta.Regions | None = None
) -> Iterator[Iterable[str]]:
    """Each document, as blocks of text that must be read before the next document."""
    suffix = suffix_of(path)
    if regions is not None:
        yield from regions.cut(path, progress)
    elif suffix in fasta.SUFFIXES:
        yield from (blocks for _, blocks in fasta.records(path, progress))
    elif suffix == "bed":
        raise UserError(f"{path} holds intervals, not text; give it to `based prepare` as --bed")
    elif suffix == "parquet":
        yield from ([text] for text in _parquet_texts(path, field))
        progress(path.stat().length)
    elif suffix in records.JSON_SUFFIXES:
        for number, record in records.json_records(path, progress):
            yield [_record_text(record, field, path, number)]
    elif suffix in records.CSV_SUFFIXES:
        yield from (cells for _, cells in records.csv_fields(path, [[field]], progress))
    else:
        yield text_blocks(path, progress)


def _glob(pattern: epath.Path) -> list[epath.Path]:
    text = os.fspath(pattern)
    if not storage.is_remote(pattern):
        return [epath.Path(match) for match in sorted(glob.glob(text, recursive=True))]
    filesystem, inner = fsspec.url_to_fs(text)
    scheme = text.partition("://")[0]
    return [epath.Path(f"{scheme}://{match}") for match in sorted(filesystem.glob(inner))]


def _walk(path: epath.Path) -> Iterator[epath.Path]:
    if not path.is_dir() or any((path / n).exists() for n in (STORE_MANIFEST, STORE_PROGRESS)):
        yield path
        return
    for child in sorted(path.iterdir()):
        if not child.name.startswith("."):
            yield from _walk(child)


def _record_text(record: dict, field: str, path: epath.Path, number: int) -> str:
    key = field if field in record else records.find([field], record, f"{path}, line {number}")
    if not isinstance(text := record.get(key), str):
        raise UserError(
            f"{path}, line {number}: it has no text in {field!r}; its keys are {list(record)[:8]}"
        )
    return text


def _parquet_texts(path: epath.Path, field: str) -> Iterator[str]:
    import pyarrow
    from pyarrow import parquet

    try:
        with path.open("rb") as file:
            table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            column = records.find([field], table.schema_arrow.names, path)
            if column is None:
                raise UserError(
                    f"{path} has no column {field!r}; set the text field to one of "
                    f"{table.schema_arrow.names[:8]}"
                )
            batches = table.iter_batches(256, columns=[column])
            texts = (text for batch in batches for text in batch.column(0).to_pylist())
            for row, text in enumerate(texts, 1):
                if not isinstance(text, str):
                    raise UserError(f"{path}, row {row}: {column!r} holds no text; mend or drop it")
                yield text
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole Parquet file ({error}); fetch it again") from None
