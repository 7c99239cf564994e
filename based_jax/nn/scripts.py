"""Classes that a script defines: its name in a config, and whether importing it is harmless."""

import ast
import importlib.util
import pathlib
import sys
from collections.abc import Iterator

from pallas_kernels.errors import UserError

SUFFIX = ".py"
MAIN = "__main__"
# A process that `multiprocessing` spawns runs its parent's script under the second name.
MAIN_NAMES = (MAIN, "__mp_main__")
_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")


def home_of(module: str) -> str:
    """What a kind calls `module`. The running script is `train.py`, or `package/train.py`.

    That is a name to find on Python's path, and never a place: a config that could name any file
    could run one that was downloaded beside it.
    """
    if module not in MAIN_NAMES:
        return module
    main = sys.modules.get(module)
    if spec := getattr(main, "__spec__", None):
        return spec.name.replace(".", "/") + SUFFIX
    path = pathlib.Path(getattr(main, "__file__", None) or "")
    return path.name if path.suffix == SUFFIX and "." not in path.stem else MAIN


def module_of(home: str) -> str:
    """The name under which `home` is imported."""
    return home.removesuffix(SUFFIX).replace("/", ".") if home.endswith(SUFFIX) else home


def check_importable(script: str, what: str) -> None:
    """Raises unless `script` is on Python's path, and importing it would only define things."""
    try:
        spec = importlib.util.find_spec(module_of(script))
    except (ImportError, ValueError):
        spec = None
    if spec is None or not (spec.origin or "").endswith(SUFFIX):
        raise UserError(
            f"{what} was defined in a script; add the folder that holds {script} to PYTHONPATH"
        )
    path = pathlib.Path(spec.origin or "")
    try:
        line = min(_lines_that_act(ast.parse(path.read_bytes())), default=None)
    except (OSError, SyntaxError) as error:
        raise UserError(f"cannot import {what}: {error}") from error
    if line is not None:
        raise UserError(
            f"importing {what} would run line {line} of {path} again; "
            'move that under `if __name__ == "__main__":`'
        )


def _lines_that_act(node: ast.AST) -> Iterator[int]:
    """Where the top level calls or loops, outside definitions and the guard."""
    if isinstance(node, ast.Call | ast.For | ast.While):
        yield node.lineno
    elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda):
        guard = isinstance(node, ast.If) and ast.unparse(node.test) in _GUARDS
        for child in node.orelse if guard else ast.iter_child_nodes(node):  # type: ignore[attr-defined]
            yield from _lines_that_act(child)
