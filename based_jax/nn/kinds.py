"""How a config names a part: a mixer, a block, an MLP, a norm or a task.

Each has a kind, which is a word for one of ours and `module:Class` for a user's, and a frozen
dataclass of settings. Either one finds the class again.
"""

import dataclasses
import importlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any, cast

from based_jax.nn import scripts
from pallas_kernels.errors import UserError

# How each role's class is declared, for errors.
_DECLARED = {
    "mixer": "Mixer, config=...",
    "block": "Block",
    "MLP": "MLP",
    "norm": "Norm",
    "task": "Task",
}
_BY_KIND: dict[tuple[str, str], Any] = {}
_BY_CONFIG: dict[type, Any] = {}


def register(part: Any, config: type, kind: str = "") -> None:
    """`part` is a class with a `role`."""
    part.kind = kind or f"{scripts.home_of(part.__module__)}:{part.__qualname__}"
    part.config_class = config
    other = _BY_CONFIG.get(config, part)
    if other.kind != part.kind and _place(other) != _place(part):
        raise UserError(
            f"{config.__name__} is {other.__name__}'s; give {part.__name__} a subclass of it"
        )
    _BY_KIND[part.role, part.kind] = _BY_CONFIG[config] = part


def field(role: str, default: Any) -> Any:
    """A field that names a part. If `default` is a mapping, it maps names to such parts."""
    if isinstance(default, Mapping):
        return dataclasses.field(default_factory=default.copy, hash=False, metadata={"role": role})  # type: ignore[attr-defined]
    return dataclasses.field(default=default, metadata={"role": role})


def role_of(field: dataclasses.Field[Any]) -> str | None:
    return field.metadata.get("role")


def of_kind(role: str, kind: str, *, may_import: bool = True) -> Any:
    """The class with a built-in name, or the one at `module:Class` or `script.py:Class`."""
    part = _BY_KIND.get((role, kind)) or _found(role, kind, may_import)
    # A notebook's cell may have redefined the config alone.
    old = part.config_class
    new = getattr(sys.modules.get(old.__module__), old.__qualname__, old)
    if isinstance(new, type) and new not in _BY_CONFIG and _place(new) == _place(old):
        part.config_class, _BY_CONFIG[new] = new, part
    return part


def class_for(config: Any, role: str | None = None) -> Any:
    """The class that `config` configures."""
    namesakes = (
        p for known, p in reversed(_BY_CONFIG.items()) if _place(known) == _place(type(config))
    )
    part = _BY_CONFIG.get(type(config)) or next(namesakes, None)
    if part is None or role not in (None, part.role):
        example = ", such as TaylorConfig()" * (role == "mixer")
        raise UserError(f"{config!r} is not a {role or 'part'}'s config{example}")
    return part


def config_of(role: str, given: Any) -> Any:
    """The config that a kind, a class or a config stands for."""
    if isinstance(given, str):
        given = of_kind(role, given)
    if isinstance(given, type) and getattr(given, "role", None) == role:
        given = cast(Any, given).config_class()
    class_for(given, role)
    return given


def is_ours(part: type) -> bool:
    return part.__module__.startswith("based_jax.")


def is_built_in(config: Any) -> bool:
    """Whether it, and every part inside it, is ours."""
    return all(is_ours(class_for(part)) for part in with_inner(config))


def with_inner(config: Any) -> Iterator[Any]:
    """A part's config, and then those of the parts that it holds."""
    yield config
    for key in filter(
        role_of, dataclasses.fields(config) if dataclasses.is_dataclass(config) else ()
    ):
        for inner in getattr(config, key.name).values():
            yield from with_inner(inner)


def _found(role: str, kind: str, may_import: bool) -> Any:
    home, colon, name = kind.partition(":")
    if not colon:
        known = ", ".join(sorted(k for r, k in _BY_KIND if r == role and ":" not in k))
        raise UserError(f"unknown {role} {kind!r}; use one of {known}, or module:Class")
    module, what = scripts.module_of(home), f"the {role} {kind}"
    if home == scripts.MAIN:
        return _namesake(role, name)
    # Python would import the running script again, as if it were another module.
    running = scripts.module_of(scripts.home_of(scripts.MAIN)) == module
    if part := _defined(role).get((scripts.MAIN if running else module, name)):
        return part
    try:
        if not may_import:
            raise UserError(f"{what} is not ours; if you trust it, import {module} first")
        if module != home or running:
            scripts.check_importable(module.replace(".", "/") + scripts.SUFFIX, what)
    except UserError:
        # The script may have been renamed, or its class copied into the one that is running.
        if module != home and (part := _defined(role).get((scripts.MAIN, name))):
            return part
        raise
    try:
        importlib.import_module(module)
    except (ImportError, TypeError, ValueError) as error:
        is_missing = getattr(error, "name", None) == module.partition(".")[0]
        fix = "; add its folder to PYTHONPATH, as in PYTHONPATH=." if is_missing else ""
        raise UserError(f"cannot import {what}: {error}{fix}") from error
    if not (part := _defined(role).get((module, name))):
        raise UserError(
            f"unknown {role} {kind!r}; {home} must define `class {name}({_DECLARED[role]})` "
            "when it is imported"
        )
    if module != home:  # What is saved from here on is checked again before it is imported.
        part.kind, _BY_KIND[role, kind] = kind, part
    return part


def _namesake(role: str, name: str) -> Any:
    """A notebook's class has no home, so the user must have defined or imported it."""
    named = {home: p for (home, n), p in _defined(role).items() if n == name and ":" in p.kind}
    if scripts.MAIN not in named and len(named) != 1:
        raise UserError(
            f"the {role} {name} was defined in a notebook or a script; define it again, or put it "
            f"in a module and change the stored kind from __main__:{name} to module:{name}"
        )
    return named.get(scripts.MAIN) or named.popitem()[1]


def _defined(role: str) -> dict[tuple[str, str], Any]:
    return {_place(part): part for part in _BY_KIND.values() if part.role == role}


def _place(cls: type) -> tuple[str, str]:
    """What stays the same when a class is defined again."""
    module = scripts.MAIN if cls.__module__ in scripts.MAIN_NAMES else cls.__module__
    return module, cls.__qualname__
