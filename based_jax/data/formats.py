"""A file's format, which a flag or its name gives. Its contents may only refuse it."""

import contextlib
import itertools
import json
import re

from etils import epath

from based_jax.config.schema import Format
from based_jax.data import fasta, records, text_files
from based_jax.system import terminal
from pallas_kernels.errors import UserError

ID_TYPES = {"uint16": "<u2", "uint32": "<u4", "uint64": "<i8"}
_BY_SUFFIX = {
    **dict.fromkeys(records.JSON_SUFFIXES, "jsonl"),
    **dict.fromkeys(fasta.SUFFIXES, "fasta"),
    **{suffix: suffix for suffix in (*records.CSV_SUFFIXES, "parquet", "bed")},
    **dict.fromkeys(("txt", "text", "md", "rst", "py"), "text"),
}
HAVE_FIELDS = ("jsonl", "csv", "tsv", "parquet")
_SHARD_NAME = re.compile(
    r"\.(csv|tsv|fasta|fna|fa)[-._](part[-_]?)?\d[^.]*(\.(b?gz|zstd?))?$", re.I
)
_NOTE_NAME = re.compile(
    r"(readme|licen[cs]e|copying|notice|_success|(md5|sha\d+)sums)(\.\w+)?|dataset_infos?\.json",
    re.I,
)


def format_of(path: epath.Path, named: Format = "auto") -> str:
    """`tokens`, or a format of text. A command may read both, and `named` is for one."""
    by_name = _BY_SUFFIX.get(text_files.suffix_of(path))
    if path.suffix in (".bin", ".idx") or (named in ID_TYPES and not (by_name or is_note(path))):
        return "tokens"
    return (by_name or "text") if named in ("auto", *ID_TYPES) else named


def is_note(path: epath.Path) -> bool:
    """Whether its name is one that data sets give to what describes them."""
    return bool(_NOTE_NAME.fullmatch(path.name))


def check_is_plain(path: epath.Path) -> None:
    """For a file that is plain text only by default."""
    if _begins_as_jsonl(path):
        found, evidence = "jsonl", "holds JSON Lines"
    elif match := _SHARD_NAME.search(path.name):
        found, evidence = _BY_SUFFIX[match[1].lower()], f"is named as a shard of a .{match[1]} file"
    else:
        return
    mend = f"give --format={found} to read its records, or --format=text to read it as it stands"
    if text_files.suffix_of(path) not in _BY_SUFFIX:
        raise UserError(f"{path} {evidence}, but would be read as plain text; {mend}")
    terminal.warn(f"{path} {evidence}, but its name makes it plain text; {mend}.")


def _begins_as_jsonl(path: epath.Path) -> bool:
    with contextlib.closing(text_files.text_blocks(path)) as blocks:
        if not re.match(r'\s*\{\s*"', next(blocks)):
            return False
    try:
        first, *others = (line for _, line in itertools.islice(text_files.numbered_lines(path), 2))
        json.loads(first)
    except (ValueError, RecursionError):  # A line too long to be a record, too.
        return False
    return all(line.lstrip("\ufeff \t").startswith("{") for line in others)
