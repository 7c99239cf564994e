"""From files to documents. A text file is one document; other kinds have one a record."""

from collections.abc import Iterable, Iterator, Sequence

from etils import epath

from based_jax.config.schema import Format
from based_jax.data import fasta, formats, records
from based_jax.data.bucket_reads import naming_failures
from based_jax.data.text_files import Progress, text_blocks
from based_jax.system import terminal
from pallas_kernels.errors import UserError


def documents(
    path: epath.Path,
    field: str,
    progress: Progress,
    regions: fasta.Regions | None = None,
    format: Format = "auto",
) -> Iterator[Iterable[str]]:
    """Each document, as blocks of text that must be read before the next document."""
    kind = formats.format_of(path, format)
    if regions is not None:
        yield from regions.cut(path, progress)
    elif kind == "fasta":
        yield from (blocks for _, blocks in fasta.records(path, progress))
    elif kind == "bed":
        raise UserError(f"{path} holds intervals, not text; give it to `based prepare` as --bed")
    elif kind == "parquet":
        yield from ([text] for text in _parquet_texts(path, field))
        progress(path.stat().length)
    elif kind == "jsonl":
        for number, record in records.json_records(path, progress):
            yield [_record_text(record, field, path, number)]
    elif kind in records.CSV_SUFFIXES:
        yield from (cells for _, cells in records.csv_fields(path, [[field]], progress, kind))
    else:
        if format != "text":
            formats.check_is_plain(path)
        yield text_blocks(path, progress)


def warn_of_unused_field(files: Sequence[epath.Path], field: str, format: Format) -> None:
    kinds = {formats.format_of(file, format) for file in files}
    if field != "text" and kinds.isdisjoint(formats.HAVE_FIELDS):
        terminal.warn_once(
            f"the text field {field!r} is not used, since {files[0]} is read as {min(kinds)}; "
            "drop --text_field (data.text_field), or give the file's --format."
        )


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
        with naming_failures(path), path.open("rb") as file:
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
        if isinstance(error, OSError) and (error.errno or error.__cause__):
            raise  # The storage failed, and the file may be whole.
        raise UserError(f"{path} is not a whole Parquet file ({error}); fetch it again") from None
