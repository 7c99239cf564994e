"""The code of a mixer that a script or a notebook defines.

A notebook has no file, and a script's file holds the call to the sweep too, which may change.
"""

import ast
import dis
import inspect
import sys
import textwrap
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any


def is_scripted(definition: Any) -> bool:
    module = sys.modules.get(definition.__module__)
    return definition.__module__ in ("__main__", "builtins") or module is None


def definitions_of(classes: Sequence[type]) -> tuple[list[str], list[ModuleType]]:
    """The scripted functions and constants that the classes use, and the modules that those do."""
    sources, modules, seen = set(), [], set()

    def visit(name: str, value: Any) -> None:
        value = getattr(value, "fget", None) or getattr(value, "__func__", value)
        if isinstance(value, ModuleType):
            modules.append(value)
        elif isinstance(value, int | float | str):
            sources.add(f"{name} = {value!r}")
        elif callable(value) and id(value) not in seen:
            seen.add(id(value))
            value = value if isinstance(value, type) else inspect.unwrap(value)
            if not isinstance(value, type | FunctionType):
                return
            if not is_scripted(value):
                modules.append(sys.modules[value.__module__])
            elif isinstance(value, FunctionType):
                read(value)
            else:
                for key, member in vars(value).items():
                    if not key.startswith("_") or callable(member):
                        visit(key, member)
                for base in value.__bases__:
                    visit("", base)

    def read(function: FunctionType) -> None:
        if function.__code__.co_filename == "<string>":  # A dataclass wrote it.
            return
        # Parsed and written out again, so that comments and layout do not count.
        sources.add(ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function)))))
        for name in _names_in(function.__code__):
            visit(name, function.__globals__.get(name))

    for cls in classes:
        visit("", cls)
    return sorted(sources), modules


def _names_in(code: CodeType) -> Iterator[str]:
    """The globals that it reads, and not its attributes, which may share a name with one."""
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
