"""Tables of records as people save them: JSONL, or CSV with any usual separator."""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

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
    path: epath.Path, progress: text_files.Progress = int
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


def read_fields(path: epath.Path, fields: Fields) -> list[Any]:
    """For each record, a tuple of its place in the file and its values of `fields`."""
    read = _json_fields if text_files.suffix_of(path) in JSON_SUFFIXES else csv_fields
    rows = [(f"{path}, line {number}", *values) for number, values in read(path, fields)]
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


def csv_fields(
    path: epath.Path, fields: Fields, progress: text_files.Progress = int
) -> Iterator[tuple[int, list[Any]]]:
    """Each row's first line's number, and its cells for `fields`."""
    csv.field_size_limit(text_files.MAX_RECORD_CHARACTERS)
    lines = text_files.lines(path, progress)
    start, separator, header, columns = _header(path, lines, fields)
    reader, number = _reader(lines, separator, strict=True), start + 1
    try:
        for cells in reader:
            # Files joined end to end repeat their header.
            if any(map(str.strip, cells)) and cells != header:
                if len(cells) < len(header) or any(cells[len(header) :]):
                    raise csv.Error(f"{len(cells)} cells under {len(header)} headings")
                yield number, [cells[column] for column in columns]
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {number}: {error}; check its quotes and separators"
        ) from None


def _header(path: epath.Path, lines: Iterator[str], fields: Fields) -> tuple[int, str, list, list]:
    """Reads up to the header: its line's number, separator and cells, and each field's column."""
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    for number, line in itertools.islice(filled, HEADER_WITHIN):
        for separator in SEPARATORS:
            cells = next(_reader([line], separator, strict=False))
            keys = [find(names, cells, f"{path}, line {number}") for names in fields]
            if None not in keys:
                return number, separator, cells, [cells.index(key) for key in keys]
    wanted = " and ".join(" or ".join(names) for names in fields)
    raise UserError(
        f"{path} has no header with {wanted} in its first {HEADER_WITHIN} lines; add one"
    )


def _reader(lines: Iterable[str], separator: str, strict: bool) -> Any:
    ended = (line + "\n" for line in lines)
    return csv.reader(ended, delimiter=separator, skipinitialspace=True, strict=strict)
