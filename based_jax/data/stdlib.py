"""The default corpus: the source of the Python standard library on this machine."""

import os
import pathlib
import sysconfig
import zlib

from etils import epath

# Test suites hold deliberately broken files, and the others are generated tables.
SKIPPED = {
    "site-packages",
    "dist-packages",
    "test",
    "tests",
    "idle_test",
    "encodings",
    "pydoc_data",
}
HELD_OUT_ONE_IN = 20


def stdlib_files(*, held_out: bool) -> list[epath.Path]:
    """A hash of each file's name decides its side, and its place in the order."""
    root = pathlib.Path(sysconfig.get_path("stdlib"))
    files = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = set(subfolders) - SKIPPED
        for path in (pathlib.Path(folder, name) for name in names if name.endswith(".py")):
            files.append((zlib.crc32(path.relative_to(root).as_posix().encode()), path))
    return [
        epath.Path(path)
        for digest, path in sorted(files)
        if (digest % HELD_OUT_ONE_IN == 0) == held_out
    ]
