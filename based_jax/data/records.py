"""Tables of records as people save them: JSONL, or CSV with any usual separator."""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from etils import epath

from based_jax.data import text_files
from based_jax.data.text_files import HEADER_WITHIN
from pallas_kernels.errors import UserError

JSON_SUFFIXES, CSV_SUFFIXES = ("jsonl", "ndjson", "json"), ("csv", "tsv")
SEPARATORS = ",;\t|"
Fields = Sequence[Sequence[str]]
"""For each wanted field, the names that it may have, the preferred first."""


def find(names: Sequence[str], among: Iterable[str], place: object) -> str | None:
    """The first of `names` that is there, as it is spelt there, which may be in another case."""
    among = list(among)
    for name in names:
        alike = [other for other in among if other.strip().lower() == name.lower()]
        if len(alike) == 1 or alike.count(name) == 1:
            return name if name in alike else alike[0]
        if alike:
            raise UserError(f"{place}: more than one field is called {name!r}; rename the others")
    return None


def json_records(
    path: epath.Path, progress: text_files.Progress = text_files.no_progress
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's number and object."""
    for number, line in text_files.numbered_lines(path, progress):
        try:
            record = json.loads(line)
            if not isinstance(record, dict):
                raise ValueError("it is not an object")
            if "\\ud" in line or "\\uD" in line:
                # JSON can spell half of a surrogate pair, which is not text.
                json.dumps(record, ensure_ascii=False).encode()
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg} at column {error.colno}" if hasattr(error, "colno") else error  # type: ignore[union-attr]
            raise UserError(
                f"{path}, line {number}: {cause}; each line must be a JSON object"
            ) from None
        yield number, record


def read_fields(path: epath.Path, fields: Fields, format: str = "auto") -> list[Any]:
    """For each record, a tuple of its place in the file and its values of `fields`."""
    kind = text_files.suffix_of(path) if format == "auto" else format
    if kind == "parquet":
        raise UserError(f"{path} is Parquet, from which we read only text; save it as JSONL or CSV")
    if format not in ("auto", "jsonl", *CSV_SUFFIXES):
        raise UserError(f"{path} must be a table; give --format as jsonl, csv or tsv")
    is_json = kind in JSON_SUFFIXES
    found = _json_fields(path, fields) if is_json else csv_fields(path, fields, kind=kind)
    rows = [(f"{path}, line {number}", *values) for number, values in found]
    if not rows:
        raise UserError(f"{path} holds no records; give data that does")
    return rows


def _json_fields(path: epath.Path, fields: Fields) -> Iterator[tuple[int, list[Any]]]:
    for number, record in json_records(path):
        keys = [find(names, record, f"{path}, line {number}") for names in fields]
        if None in keys:
            missing = " or ".join(fields[keys.index(None)])
            raise UserError(f"{path}, line {number}: no {missing} among {list(record)[:8]}")
        yield number, [record[key] for key in keys if key is not None]


class _Header(NamedTuple):
    """A line that names every wanted field: how it is written, and where each field is."""

    number: int
    dialect: dict[str, Any]
    cells: list[str]
    columns: list[int]


def csv_fields(
    path: epath.Path,
    fields: Fields,
    progress: text_files.Progress = text_files.no_progress,
    kind: str = "csv",
) -> Iterator[tuple[int, list[Any]]]:
    """Each row's first line's number, and its cells for `fields`."""
    csv.field_size_limit(text_files.MAX_RECORD_CHARACTERS)
    # Files joined end to end repeat their byte-order mark and their header.
    lines, ahead = itertools.tee(
        line.removeprefix("\ufeff") + "\n" for line in text_files.lines(path, progress)
    )
    header = _find_header(path, ahead, fields, "\t" if kind == "tsv" else SEPARATORS)
    del ahead  # Or `tee` would keep every line for it.
    reader = csv.reader(itertools.islice(lines, header.number, None), strict=True, **header.dialect)
    number = header.number + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and (cells != header.cells or len(cells) == 1):
                _check_row(cells, header)
                yield number, [cells[column] for column in header.columns]
            number = header.number + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {number}: {error}; check its quotes and separators"
        ) from None


def _check_row(cells: list[str], header: _Header) -> None:
    width = len(header.cells)
    if len(cells) < width or any(cells[width:]) or len(cells) > width == 1:
        raise csv.Error(f"{len(cells)} cells under {width} headings")
    # A TSV often has no quoting, and then two stray quotes would make one row of several.
    if header.dialect["delimiter"] == "\t" and any(
        0 < cell.count("\t") == cell.count("\n") * (width - 1) for cell in cells
    ):
        raise csv.Error("a quoted cell seems to hold whole rows")


def _find_header(
    path: epath.Path, lines: Iterator[str], fields: Fields, separators: str
) -> _Header:
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    first = list(itertools.islice(filled, HEADER_WITHIN))
    readings = (_as_header(path, *line, fields, separators) for line in first)
    found = [header for header in readings if header]
    if not found:
        if first and first[0][1].startswith('{"'):
            raise UserError(
                f"{path} begins as JSON Lines, not as a table; name it .jsonl, or for --data "
                "give --format=jsonl"
            )
        wanted = " and ".join(" or ".join(names) for names in fields)
        raise UserError(
            f"{path} has no header with {wanted} in its first {HEADER_WITHIN} lines; add one"
        )
    fullest = max(found, key=lambda header: sum(map(bool, header.cells)))
    if fullest is not found[0]:
        raise UserError(
            f"{path}: line {found[0].number} or {fullest.number} could be the header; "
            "drop the title, or quote the text"
        )
    return fullest


def _as_header(
    path: epath.Path, number: int, line: str, fields: Fields, separators: str
) -> _Header | None:
    """Split at the separator that gives the most cells."""
    found = []
    for separator in separators:
        dialect: Any = {"delimiter": separator, "skipinitialspace": f"{separator} " in line}
        cells = next(csv.reader([line], **dialect))
        keys = [find(names, cells, f"{path}, line {number}") for names in fields]
        if None not in keys:
            found.append(_Header(number, dialect, cells, [cells.index(key or "") for key in keys]))
    return max(found, key=lambda header: len(header.cells), default=None)
