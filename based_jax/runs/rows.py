"""A sweep's results: one row for each run, from which every choice and plot follows."""

import hashlib
import json
from collections.abc import Callable, Iterable
from typing import Any

import fsspec
from etils import epath

from based_jax.runs import migrations
from based_jax.runs.workdir import Workdir
from based_jax.system import hosts, storage
from pallas_kernels.errors import UserError

FORMAT, FORMAT_VERSION = "based-jax sweep row", 2
ROWS = "rows.jsonl"
Row = dict[str, Any]
_KEYS = {"point", "config", "learning_rate", "seed", "status", "validation", "test", "state_bytes"}


class RowFolder:
    """A file for each row, so that many machines can write, and a kill tears none."""

    def __init__(self, path: epath.Path) -> None:
        self.path = path

    def read(self) -> dict[str, Row]:
        """By their files' names."""
        paths = [path for path in storage.children(self.path) if path.suffix == ".json"]
        paths = [path for path in paths if not path.name.startswith(".")]
        return {path.stem: _checked(storage.read_json(path), path) for path in paths}

    def rows(self) -> list[Row]:
        return list(self.read().values())

    def adopt(self, rows: Iterable[Row]) -> None:
        """Takes in published rows, and replaces none of its own."""
        own = {name_of(row["config"]) for row in self.rows()}
        for row in rows:
            if (name := name_of(row["config"])) not in own:
                self.write(name, row)

    def write(self, name: str, row: Row) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        storage.write_atomically(self.path / f"{name}.json", _line(row))


def name_of(config: dict[str, Any]) -> str:
    """For a new row's file and its run's folder. Only `adopt` tells runs apart by it."""
    text = json.dumps(storage.finite(config), sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def publish(
    rows: list[Row], workdir: epath.Path, draw: Callable[[list[Row], epath.Path], None]
) -> None:
    """Writes rows.jsonl and calls `draw(rows, workdir)`, while no other machine does."""
    if hosts.is_first() and rows:
        with Workdir(workdir).lock(wait=True):
            Workdir(workdir).write(ROWS, as_lines(rows))
            draw(rows, workdir)


def read_rows(path: epath.Path) -> list[Row]:
    """Reads what `publish` wrote, compressed or not."""
    try:
        with path.open("rb") as file:
            codec = fsspec.compression.compr[fsspec.utils.infer_compression(path.name)]
            lines = codec(file, mode="rb").read().splitlines()
        rows = {number: json.loads(line) for number, line in enumerate(lines, 1) if line.strip()}
    except FileNotFoundError:
        raise storage.missing("no rows at", path) from None
    except (ValueError, EOFError) as error:
        raise UserError(f"{path} is not a sweep's rows, or is damaged ({error})") from None
    return [_checked(row, f"{path}, line {number},") for number, row in rows.items()]


def as_lines(rows: Iterable[Row]) -> bytes:
    return "".join(map(_line, rows)).encode()


def _line(row: Row) -> str:
    stamped = {"format": FORMAT, "format_version": FORMAT_VERSION} | row
    return json.dumps(storage.finite(stamped), separators=(",", ":")) + "\n"


def _checked(row: Any, source: object) -> Row:
    storage.check_format(row, source, FORMAT, FORMAT_VERSION)
    later = {"defaults", "contents"} if row["format_version"] > 1 else set()
    if missing := (_KEYS | later) - row.keys():
        raise UserError(
            f"{source} lacks {min(missing)}; restore it, or delete it to repeat its run"
        )
    return migrations.row(row)
