"""Files that appear whole or not at all, on a disk or in object storage."""

import difflib
import json
import math
import os
import pathlib
import sys
import zlib
from typing import Any

import fsspec
from etils import epath

from pallas_kernels.errors import UserError

PARTIAL_SUFFIX = ".partial"


def is_remote(path: object) -> bool:
    return "://" in str(path)


def resolve(path: str | os.PathLike) -> epath.Path:
    """An absolute local path, or a remote one unchanged."""
    if not is_remote(path):
        return epath.Path(os.path.abspath(os.path.expanduser(path)))
    scheme = str(path).partition("://")[0]
    if scheme != "gs":
        raise UserError(f"{path} is neither a local path nor gs://; copy it to one")
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError:
        raise UserError(f"{path} needs gcsfs; install the `gcs` extra") from None
    # Other hosts, and TensorStore, write behind the back of a cache of listings.
    fsspec.config.conf.setdefault(scheme, {}).setdefault("use_listings_cache", False)
    return epath.Path(path)


def absolute(path: str) -> str:
    """A data path that holds from any directory."""
    return path.rstrip("/") if is_remote(path) else str(resolve(path))


def failures() -> tuple[type[Exception], ...]:
    """What a read or a write may raise. A bucket's libraries do not keep to `OSError`."""
    kinds = {
        "gcsfs.retry": "HttpError",
        "aiohttp": "ClientError",
        "google.auth.exceptions": "GoogleAuthError",
    }
    loaded = (getattr(sys.modules[m], name) for m, name in kinds.items() if m in sys.modules)
    return OSError, *loaded


def children(folder: epath.Path) -> list[epath.Path]:
    """Empty if there is no such folder. Unlike `exists`, it takes no other failure for that."""
    try:
        return sorted(folder.iterdir())
    except FileNotFoundError:
        return []


def did_you_mean(path: str | os.PathLike) -> str:
    """A question that names the local path nearest to a missing one, or else nothing."""
    absent = os.path.expanduser(path).rstrip("/")
    if is_remote(path) or os.path.exists(absent):
        return ""
    while (folder := os.path.dirname(absent)) and not os.path.exists(folder):
        absent = folder
    names = [p.name for p in pathlib.Path(folder).glob("*")]
    close = difflib.get_close_matches(os.path.basename(absent), names, n=1, cutoff=0.7)
    return f"did you mean {os.path.join(folder, close[0])}?" if close else ""


def missing(what: str, path: str | os.PathLike, mend: str = "check the path") -> UserError:
    return UserError(f"{what} {path}; {did_you_mean(path) or mend}")


def files_under(folder: epath.Path) -> list[epath.Path]:
    if is_remote(folder):
        filesystem, inner = fsspec.url_to_fs(str(folder))
        return [epath.Path(f"gs://{name}") for name in filesystem.find(inner) if name[-1] != "/"]
    found = ([path] if path.is_file() else files_under(path) for path in folder.iterdir())
    return [path for paths in found for path in paths]


def move(source: epath.Path, target: epath.Path) -> None:
    """Moves a folder. In a bucket, where the target's parent cannot be made first, by copying."""
    if is_remote(source):
        for path in files_under(source):
            path.copy(target / path.relative_to(source))
        source.rmtree()
    else:
        target.parent.mkdir(exist_ok=True)
        source.rename(target)


def read_fresh(path: epath.Path) -> bytes | None:
    """A small remote object as it is now, past any cache, or None if there is none."""
    filesystem, inner = fsspec.url_to_fs(str(path))
    filesystem.invalidate_cache()
    try:
        return filesystem.cat_file(inner)
    except FileNotFoundError:
        return None


def write_atomically(path: epath.Path, content: str | bytes) -> None:
    data = content.encode() if isinstance(content, str) else content
    if is_remote(path):  # An object appears only once it is complete.
        path.write_bytes(data)
        return
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    with open(partial, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    os.replace(partial, path)


def read_json(path: epath.Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged ({error}); restore it") from None
    if not isinstance(fields, dict):
        raise UserError(f"{path} does not hold a JSON object; restore it")
    return fields


def write_manifest(path: epath.Path, kind: str, version: int, fields: dict[str, Any]) -> None:
    """Writes the file that says what a stored thing is."""
    write_atomically(path, manifest_text(kind, version, fields))


def manifest_text(kind: str, version: int, fields: dict[str, Any]) -> str:
    manifest = {"format": kind, "format_version": version, **fields}
    return json.dumps(finite(manifest), indent=2) + "\n"


def read_manifest(path: epath.Path, kind: str, newest_version: int) -> dict[str, Any]:
    manifest = read_json(path)
    check_format(manifest, path, kind, newest_version)
    return manifest


def seal(fields: dict[str, Any], key: str) -> int:
    """The checksum to keep under `key`, of all the other fields."""
    others = {name: value for name, value in fields.items() if name != key}
    return zlib.crc32(json.dumps(others, sort_keys=True).encode())


def is_manifest(path: epath.Path, kind: str) -> bool:
    """Whether we wrote this file, as the manifest of a `kind`."""
    try:
        return read_json(path).get("format") == kind
    except UserError:
        return False


def check_format(fields: Any, source: object, kind: str, newest_version: int) -> None:
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if not isinstance(version, int) or fields.get("format") != kind:
        raise UserError(f"{source} does not describe a {kind}; check the path")
    if version > newest_version:
        raise UserError(
            f"{source} has format version {version}, and this based-jax reads up to "
            f"{newest_version}; upgrade it"
        )


def finite(value: Any) -> Any:
    """`value` with None for each number that is not finite, since JSON has no NaN."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
