"""From YAML files and overrides to a checked `Config`, and back."""

import dataclasses
import difflib
import os
import typing
from collections.abc import Mapping, Sequence
from typing import Any

import pydantic

from based_jax import tasks
from based_jax.config import yaml_text
from based_jax.config.presets import preset_paths
from based_jax.config.schema import Config
from based_jax.mixers.base import in_place_of
from based_jax.model.config import ModelConfig
from based_jax.nn import kinds
from based_jax.system import storage
from based_jax.system.mesh import MeshConfig
from pallas_kernels.errors import UserError

T = typing.TypeVar("T")
# The keys at which a kind alone may stand for a section.
_PART_KEYS = "block", "mlp", "norm", "final_norm", "task"
Paths = str | os.PathLike | Sequence[str | os.PathLike]


def load_config(source: str | os.PathLike, overrides: Sequence[str] = ()) -> Config:
    """Reads a preset's name or a YAML file, and applies overrides such as `train.steps=100`."""
    presets = preset_paths()
    path = storage.resolve(presets.get(os.fspath(source), source))
    if not path.exists() or path.is_dir():
        if close := difflib.get_close_matches(os.fspath(source), presets, n=1, cutoff=0.8):
            raise UserError(f"no config {source}; did you mean the preset {close[0]}?")
        fix = f"give a YAML file or one of {', '.join(presets)}"
        raise storage.missing("no config", source, fix)
    with path.open("rb") as file:
        fields = yaml_text.parse_yaml(file.read(yaml_text.MAX_BYTES + 1), source)  # type: ignore
    if not isinstance(fields, dict):
        raise UserError(f"{source} must hold sections such as `model:`; see `based describe`")
    return with_settings(Config, _lower_keys(fields, source), overrides)


def as_config(config: Config | str | os.PathLike, overrides: Sequence[str] = ()) -> Config:
    """What a caller gives in Python, checked and spelt as it would be from a file."""
    if isinstance(config, str | os.PathLike):
        return load_config(config, overrides)
    if not isinstance(config, Config):
        raise UserError(
            "the config must come from load_config, or be a preset's name or a YAML file; "
            f"not a {type(config).__name__}"
        )
    checked = with_overrides(config, overrides)
    # Read back by its kind, a part could become a later definition of the same class.
    return (
        checked if overrides else dataclasses.replace(checked, model=config.model, task=config.task)
    )


def as_paths(paths: Paths) -> tuple[str, ...]:
    listed: Any = [paths] if isinstance(paths, str | os.PathLike) else paths
    return tuple(os.fspath(path) for path in listed)


def with_paths(config: Config, format: str | None = None, **splits: Paths) -> Config:
    """`config`, with those of `data.train`, `data.eval` and `data.test` that are given."""
    given: Any = {split: as_paths(paths) for split, paths in splits.items() if paths}
    given["format"] = format or config.data.format
    return dataclasses.replace(config, data=dataclasses.replace(config.data, **given))


def with_overrides(config: Config, overrides: Sequence[str]) -> Config:
    return with_settings(Config, to_fields(config), overrides)


def mesh_config(overrides: Sequence[str]) -> MeshConfig:
    """The mesh that overrides such as `mesh.tensor=4` describe."""
    fields = _overridden({}, overrides)
    if others := fields.keys() - {"mesh"}:
        raise UserError(f"a checkpoint fixes its {min(others)}; only mesh.* can be set here")
    return from_fields(MeshConfig, fields.get("mesh"), "mesh.")


def replacements(model: ModelConfig, layers: Sequence[int], mixer: Mapping[str, Any]) -> dict:
    """For `replace_mixers`, from a kind and plain settings, which are checked as a config's are."""
    settings, found = dict(mixer), {}
    made = kinds.of_kind("mixer", kind := settings.pop("kind"))
    for index in layers:
        old = model.mixers[model.layer_names[index]] if index < len(model.layer_names) else None
        fields = {key: to_fields(value) for key, value in in_place_of(old, made, settings).items()}
        checked: Any = from_fields(made.config_class, fields, f"{kind}.")
        found[index] = {"kind": kind, **vars(checked)}
    return found


def with_settings(cls: type[T], fields: dict[str, Any], overrides: Sequence[str]) -> T:
    """A config dataclass from plain values and overrides such as `mesh.fsdp=2`."""
    return from_fields(cls, _overridden(fields, overrides))


def from_fields(cls: type[T], fields: Any, where: str = "", *, may_import: bool = True) -> T:
    """Builds a config dataclass from plain values; `where` prefixes the keys in errors."""
    fields = {} if fields is None else fields
    if not isinstance(fields, Mapping):
        raise UserError(f"{where.rstrip('.')} must be a section of keys, not {fields!r}")
    annotated = typing.get_type_hints(cls)
    declared = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    values = {}
    for key, value in fields.items():
        if key not in declared:
            close = difflib.get_close_matches(str(key), declared, n=1)
            fix = f"did you mean {where}{close[0]}?" if close else f"use {', '.join(declared)}"
            raise UserError(
                f"unknown config key {where}{key}; {fix if declared else 'it has none'}"
            )
        if (role := kinds.role_of(declared[key])) == "mixer":
            values[key] = _mixers(value or {}, f"{where}{key}", may_import)
        elif role:
            values[key] = _part(role, value, declared[key].default, f"{where}{key}", may_import)
        else:
            values[key] = _value(annotated[key], value, f"{where}{key}", may_import)
    for field in declared.values():
        required = field.default is field.default_factory is dataclasses.MISSING
        if required and field.name not in values:
            raise UserError(f"the config lacks {where}{field.name}; add it")
    if cls is ModelConfig and not may_import:  # A layer's name alone may be a kind to import.
        given = values.get("mixers", {})
        bare = {name: None for name in values["layers"] if name not in given}
        values["mixers"] = given | _mixers(bare, f"{where}mixers", may_import)
    try:
        return cls(**values)
    except ValueError as error:
        raise UserError(f"in {where.rstrip('.') or 'the config'}: {error}") from None


def to_fields(config: Any) -> Any:
    """Plain values from which `from_fields` rebuilds `config`."""
    if dataclasses.is_dataclass(config):
        fields = {}
        for field in dataclasses.fields(config):
            write = _with_kind if kinds.role_of(field) else to_fields
            fields[field.name] = write(getattr(config, field.name))
        return {"kind": config.kind, **fields} if isinstance(config, tasks.Task) else fields
    if isinstance(config, Mapping):
        return {name: to_fields(value) for name, value in config.items()}
    if isinstance(config, tuple | list):
        return [os.fspath(x) if isinstance(x, os.PathLike) else x for x in config]
    return os.fspath(config) if isinstance(config, os.PathLike) else config


def _with_kind(part: Any) -> Any:
    if isinstance(part, Mapping):
        return {name: _with_kind(inner) for name, inner in part.items()}
    if not dataclasses.is_dataclass(part):
        return part
    return {"kind": kinds.class_for(part).kind, **to_fields(part)}


def _value(hint: Any, value: Any, key: str, may_import: bool) -> Any:
    sections = [h for h in (hint, *typing.get_args(hint)) if dataclasses.is_dataclass(h)]
    if sections and typing.get_origin(hint) in (Mapping, dict):
        if not isinstance(value, Mapping | None):
            raise UserError(f"{key} must map names to sections of keys, not be {value!r}")
        named = (value or {}).items()
        return {name: _value(sections[0], x, f"{key}.{name}", may_import) for name, x in named}
    if sections and (value is not None or hint in sections):
        return from_fields(sections[0], value, f"{key}.", may_import=may_import)  # type: ignore
    if tasks.Task in typing.get_args(hint):
        return _part("task", value, None, key, may_import)
    if typing.get_origin(hint) is tuple and not isinstance(value, list | tuple):
        value = [part.strip() for part in value.split(",")] if isinstance(value, str) else [value]
    if isinstance(value, list | tuple) and any(isinstance(item, bool) for item in value):
        raise UserError(f"{key} cannot list true or false; put them in quotes")
    if isinstance(value, bool) and bool not in (hint, *typing.get_args(hint)):
        raise UserError(f"{key} cannot be {str(value).lower()}; it is not a switch")
    adapter = pydantic.TypeAdapter(hint)
    try:
        return adapter.validate_python(value)
    except pydantic.ValidationError as error:
        raise UserError(f"{key} cannot be {value!r}: {error.errors()[0]['msg'].lower()}") from None


def _lower_keys(value: Any, source: object, are_names: bool = False) -> Any:
    """Keys may be in any case. Layers' names stay, and so do the settings of a user's own parts."""
    if isinstance(value, list):
        return [_lower_keys(item, source) for item in value]
    if not isinstance(value, dict) or ":" in str(value.get("kind")):
        return value
    lowered = {}
    for key, item in value.items():
        name = key if are_names else str(key).lower()
        if name in lowered:
            raise UserError(f"{source}: {name} is set twice, in different cases; drop one")
        holds_names = name in ("mixers", "per_layer", "input_scales", "output_scales")
        lowered[name] = item if ":" in str(key) else _lower_keys(item, source, holds_names)
    return lowered


def _part(role: str, section: Any, default: Any, key: str, may_import: bool) -> Any:
    """From a kind, or from a section of its `kind` and its settings."""
    if section is None and default is None:
        return None
    fields = dict(section) if isinstance(section, Mapping) else {"kind": section}
    try:
        part = kinds.of_kind(role, str(fields.pop("kind", default)), may_import=may_import)
    except UserError as error:
        raise UserError(f"in {key}{'.kind' * isinstance(section, Mapping)}: {error}") from None
    if not hasattr(part.config_class, "__dataclass_fields__"):
        raise UserError(f"make {part.config_class.__name__} a frozen dataclass, for {key}")
    return from_fields(part.config_class, fields, f"{key}.", may_import=may_import)


def _mixers(sections: Any, key: str, may_import: bool) -> dict[str, Any]:
    if not isinstance(sections, Mapping):
        raise UserError(f"{key} must map each mixer's name to its settings")
    mixers: dict[str, Any] = {}
    for name, fields in sections.items():
        if not isinstance(fields, Mapping | None):
            raise UserError(f"{key}.{name} must be a section of keys, not {fields!r}")
        fields = dict(fields or {})
        mixer = kinds.of_kind("mixer", str(fields.pop("kind", name)), may_import=may_import)
        mixers[name] = from_fields(
            mixer.config_class, fields, f"{key}.{name}.", may_import=may_import
        )
    return mixers


def _overridden(fields: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    for override in [overrides] if isinstance(overrides, str) else overrides:
        path, _, text = override.partition("=")
        if not text.strip():
            raise UserError(f"an override looks like train.steps=100, not {override!r}")
        value = None if text == "None" else yaml_text.parse_yaml(text, f"the override {path}")
        fields = _with(fields, path.strip().split("."), value, path)
    return fields


def _with(section: Any, keys: list[str], value: Any, path: str) -> Any:
    """A copy with one value changed, since a YAML alias may share a section with another."""
    if not keys:
        return value
    key, *rest = keys
    if isinstance(section, list):
        if not key.isdecimal() or int(key) >= len(section):
            raise UserError(f"cannot set {path}: that list's items are 0 to {len(section) - 1}")
        return [_with(x, rest, value, path) if i == int(key) else x for i, x in enumerate(section)]
    if not isinstance(section, dict | None):
        raise UserError(f"cannot set {path}: what holds {key} is a value, not a section")
    inner = (section or {}).get(key)
    if rest and key in _PART_KEYS and isinstance(inner, str):
        inner = {"kind": inner}
    return (section or {}) | {key: _with(inner, rest, value, path)}
