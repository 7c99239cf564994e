"""From paths, folders and globs to the files that they name, each once."""

import collections
import functools
import glob
import os
from collections.abc import Callable, Iterator, Sequence

import fsspec
from etils import epath

from based_jax.config.schema import Format
from based_jax.data import formats, own_files
from based_jax.data.bucket_reads import naming_failures
from based_jax.data.store import MANIFEST, PROGRESS
from based_jax.system import storage, terminal
from pallas_kernels.errors import UserError

Entries = dict[str, bool]
"""Each name in a folder, in order, and whether it is a folder's."""


def expand(
    patterns: Sequence[str], named: Format = "auto", output: epath.Path | None = None
) -> list[epath.Path]:
    """The files in sorted order. A token store stays whole, and `output` is left out."""
    paths = []
    for pattern in patterns:
        path = storage.resolve(pattern)
        if output in (path, *path.parents):
            raise UserError(f"{output} holds the input; give the store a folder of its own")
        with naming_failures(path):
            if path.exists() and not path.is_dir():
                paths.append(path)
            elif not path.exists() and (megatron := path.parent / f"{path.name}.idx").exists():
                paths.append(megatron)
            else:
                paths += _search(pattern, path, named, output)
    real = collections.Counter(p if storage.is_remote(p) else os.path.realpath(p) for p in paths)
    if repeated := next((path for path, count in real.items() if count > 1), None):
        terminal.warn_once(f"{repeated} is named or linked {real[repeated]} times; each counts.")
    return paths


def entries(folder: epath.Path) -> Entries:
    """Without editors' backups, or the empty objects by which tools mark a bucket's folders."""
    if storage.is_remote(folder):
        filesystem, inner = fsspec.url_to_fs(os.fspath(folder))
        found = {
            item["name"][len(inner) :].strip("/"): item["type"] == "directory"
            or item["name"].endswith("/")
            for item in filesystem.ls(inner, detail=True)
        }
    else:
        found = {entry.name: entry.is_dir() for entry in os.scandir(folder)}
    return {n: found[n] for n in sorted(found) if n and not n.endswith(("~", "_$folder$"))}


def visible(folder: epath.Path) -> list[epath.Path]:
    """What a folder holds, but for hidden files and our own results."""
    names = entries(folder)
    ours = own_files.results_in(folder, names)
    return [folder / name for name in names if not name.startswith(".") and name not in ours]


def _search(
    pattern: str, path: epath.Path, named: Format, output: epath.Path | None
) -> list[epath.Path]:
    root, matches = _glob(path)
    if not matches:
        raise storage.missing("no data at", pattern)
    search = _Search(output)
    reached = (match for match in matches if search.reaches(root, match))
    # `**` matches a folder and also all that is in it.
    files = list(dict.fromkeys(file for match in reached for file in search.walk(match)))
    if search.results:
        terminal.warn_once(
            f"{pattern} holds results, such as {min(search.results)}; they are left out."
        )
    if named not in ("auto", "text") and (notes := set(filter(formats.is_note, files))):
        terminal.warn_once(f"{min(notes)} is taken to describe the data, and is left out.")
        files = [file for file in files if file not in notes]
    if not files:
        raise UserError(f"{pattern} holds no text; give data that does")
    _check_alike(pattern, files, search.stores, named)
    return files


def _glob(path: epath.Path) -> tuple[epath.Path, list[epath.Path]]:
    """The longest part of `path` that exists as it is spelt, and what the rest matches there."""
    root = next((part for part in (path, *path.parents) if part.exists()), path)
    if root == path:
        return root, [path] if path.exists() else []
    rest = os.fspath(path.relative_to(root))
    if not storage.is_remote(path):
        matches = glob.glob(rest, root_dir=root, recursive=True)
        # Here alone `**` does not match the folder that it starts from.
        return root, [root] if rest == "**" else [root / match for match in sorted(matches)]
    filesystem, inner = fsspec.url_to_fs(os.fspath(root))
    matches = filesystem.glob(f"{glob.escape(inner)}/{rest}")
    names = (match[len(inner) :].strip("/") for match in sorted(matches))
    return root, [root / name for name in names if name and not name.endswith("_$folder$")]


class _Search:
    """Walks folders, and notes the token stores and the results of ours that it meets."""

    def __init__(self, output: epath.Path | None) -> None:
        self.stores: set[epath.Path] = set()
        self.results: set[epath.Path] = set()
        self._output = output
        self._entries: Callable[[epath.Path], Entries] = functools.cache(entries)
        self._results_in = functools.cache(lambda f: own_files.results_in(f, self._entries(f)))

    def reaches(self, root: epath.Path, match: epath.Path) -> bool:
        """Whether a glob's match is data, rather than part of a store or of some results."""
        for name in match.relative_to(root).parts:
            if root == self._output or self._is_store(root) or self._is_result(root / name):
                return False
            root = root / name
        return True

    def walk(self, path: epath.Path, is_folder: bool | None = None) -> Iterator[epath.Path]:
        if path == self._output:
            return
        if not (path.is_dir() if is_folder is None else is_folder):
            yield path
        elif self._is_store(path):
            self.stores.add(path)
            yield path
        else:
            for name, inner in self._entries(path).items():
                if not name.startswith(".") and not self._is_result(path / name):
                    yield from self.walk(path / name, inner)

    def _is_store(self, folder: epath.Path) -> bool:
        return any(name in self._entries(folder) for name in (MANIFEST, PROGRESS))

    def _is_result(self, path: epath.Path) -> bool:
        if path.name in self._results_in(path.parent):
            self.results.add(path)
        return path in self.results


def _check_alike(
    pattern: str, files: list[epath.Path], stores: set[epath.Path], named: Format
) -> None:
    kinds = collections.defaultdict(list)
    for file in files:
        kinds["tokens" if file in stores else formats.format_of(file, named)].append(file)
    texts = (f for kind, group in kinds.items() if kind != "tokens" for f in group)
    if stores and (text := next((f for f in texts if not formats.is_note(f)), None)):
        raise UserError(
            f"{pattern} holds the token store {min(stores)} and also text, such as {text.name}, "
            "which might then count twice; name the store or the text, or move the store"
        )
    if len(kinds) > 1:
        told = ", ".join(f"{len(group)} as {k} ({group[0].name})" for k, group in kinds.items())
        terminal.warn_once(
            f"{pattern} mixes formats, and all its files are read: {told}. To read one kind, "
            "give a glob; --format also leaves out a README."
        )
