"""Whether two pieces of work are the same: runs, a sweep's rows and linearisations alike.

Work is known by its config, whose fields say what they affect, and by its contents: a fingerprint
of each input that the config only names, and a probe of any code of the user's own.
"""

import dataclasses
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from based_jax.config.loading import to_fields, with_settings
from based_jax.model.config import LayerConfig, ModelConfig
from based_jax.nn import kinds
from based_jax.nn.settings import Affects, affects, default_of
from based_jax.system import storage
from based_jax.tasks.base import Task

Fields = dict[str, Any]
Contents = dict[str, Any]
"""Each is a fingerprint as text, "" if there is no such input, a probe, or None if unknown."""
UNKNOWN_CODE: Fields = {}
"""The probe of code that is the user's own, but of which nothing more is known."""
OWN_PARTS, OWN_INITIALISER = "block, MLP or norm", "first weights of the blocks"
HELD_OUT = ("validation", "test")
C = TypeVar("C")

# Float32 results differ by about 1e-6 between devices, and 16-bit ones by about 4e-3.
TOLERANCE, TOLERANCE_16_BIT = 1e-4, 2e-2
# The keys that say where each of the contents lies.
_PLACES = {
    "data": ["data.train"],
    "task": ["task.kind"],
    "validation": ["data.eval"],
    "test": ["data.test"],
    "tokenizer": ["data.tokenizer"],
    "first weights": ["train.init_from", "train.init_step"],
    "parent run": ["train.branch_from", "train.branch_step"],
    "teacher": ["distill.teacher", "distill.step"],
    "train.init_step": ["train.init_from", "train.init_step"],
    "train.branch_step": ["train.branch_from", "train.branch_step"],
    "distill.step": ["distill.teacher", "distill.step"],
}
_SECTION = "set"
_VARIABLES = "train.update_variables"
# Stands for the names in a section whose keys the user chooses.
_NAMES = "*"


class Setting(NamedTuple):
    """One key of a config, as JSON holds it. `owner` names its class, if that is one of ours."""

    value: Any
    default: Any
    affects: Affects
    owner: str | None = None


class Work:
    """What a command asks for, to compare with what is stored."""

    def __init__(self, config: Any, contents: Contents | None = None) -> None:
        self.config = config
        self.contents = contents or {}
        self.settings = dict(_settings(config, "", Affects.MODEL))
        if _VARIABLES in self.settings and config.model.is_built_in:  # Our layers write to none.
            self.settings[_VARIABLES] = self.settings[_VARIABLES]._replace(affects=Affects.NOTHING)

    def record(self) -> Fields:
        """What to store, and to make a `Record` of later."""
        defaults: dict[str, Fields] = {}
        for key, (_, default, _, owner) in self.settings.items():
            if owner and default is not dataclasses.MISSING:
                defaults.setdefault(owner, {})[key.rpartition(".")[2]] = default
        return {"config": to_fields(self.config), "defaults": defaults, "contents": self.contents}


class Record:
    """What was stored of some work. It is plain values, so it imports no class of the user's."""

    def __init__(self, stored: Fields) -> None:
        self.values = flattened(_plain(stored["config"]))
        self.contents: Contents = stored["contents"]
        self.is_upgraded = "first_version" in stored
        self._defaults: dict[str, Fields] = stored["defaults"]
        for entry in stored.get("history", ()):  # What resuming it has changed since.
            self.values |= entry.get("changes", {})

    def uses(self, key: str) -> bool:
        """A config may hold the settings of a mixer that none of its layers has."""
        mixer = re.match(r"model\.mixers\.([^.]+)\.", key)
        return key in self.values and (not mixer or mixer[1] in self.values["model.layers"])

    def had_by_default(self, key: str, owner: str) -> bool:
        then = self._defaults.get(owner, {}).get(key.rpartition(".")[2], dataclasses.MISSING)
        return self.values[key] == then

    def other_settings(
        self, work: Work, least: Affects, also: Collection[str] = ()
    ) -> Iterator[str]:
        """How `work` differs in the keys that affect at least that much, and those in `also`."""
        for key, (now, default, level, _) in work.settings.items():
            if level < least and key not in also:
                continue
            then = self.values.get(key, default)  # A later release may have added the key.
            if key.endswith(".kind"):
                then, now = (_kind(kind, exactly=key in also) for kind in (then, now))
            if then != now:
                then = "unset" if then is dataclasses.MISSING else then
                yield f"{key} was {then} and is now {now}"

    def other_contents(self, work: Work) -> list[str]:
        """The names of those that differ. One that is unknown counts by where it lies."""
        names = []
        for name, now in work.contents.items():
            same = _same(self.contents.get(name), now)
            if same is False or (same is None and self.has_moved(work, name)):
                names.append(name)
        return names

    def has_moved(self, work: Work, name: str) -> bool:
        """Whether `work` takes the contents of that name from another place."""
        keys = [key for key in _keys_of(name) if key in work.settings]
        if name.startswith((OWN_PARTS, OWN_INITIALISER)):
            keys = [key for key in work.settings if re.search(r"[._](block|mlp|norm)\.kind$", key)]
        return any(not _same_place(k, self.values.get(k), work.settings[k].value) for k in keys)

    def difference(self, work: Work, name: str) -> str:
        """How one of the `other_contents` differs, in words."""
        if isinstance(work.contents[name], dict):
            return f"its {self.described(name)} gave other values"
        if self.contents.get(name) == "":
            return f"it began with no {self.described(name)}"
        if self.has_moved(work, name) or work.contents[name] == "":
            return f"this command does not give its {self.described(name)}"
        return f"its {self.described(name)} had other contents"

    def described(self, name: str) -> str:
        """One of the contents in words, with where it lay."""
        place = self.values.get(next(iter(_keys_of(name)), ""))
        place = ", ".join(place) if isinstance(place, list) else place
        name = {"validation": "held-out data", "test": "test data"}.get(name, name)
        name = name.partition("@")[0]
        return f"{name} ({place})" if place else name


def with_stored_defaults(config: C, records: Sequence[Record]) -> C:
    """`config`, in which a key whose default has changed since the work began keeps its value."""
    overrides = earlier_defaults(config, records)
    return with_settings(type(config), to_fields(config), overrides) if overrides else config


def earlier_defaults(config: Any, records: Sequence[Record]) -> list[str]:
    """As overrides: the keys that `config` leaves to a default, which was another in `records`."""
    overrides = []
    for key, (value, default, _, owner) in Work(config).settings.items():
        if value != default or owner is None:
            continue
        users = [record for record in records if record.uses(key)]
        stored = [record.values[key] for record in users if record.had_by_default(key, owner)]
        if stored and all(record.values[key] != value for record in users):
            overrides.append(f"{key}={json.dumps(stored[0])}")
    return overrides


def flattened(fields: Fields, prefix: str = "") -> Fields:
    """By dotted keys. A section has a key of its own, by which it differs from none."""
    values: Fields = {}
    for name, value in fields.items():
        if isinstance(value, dict):
            values[f"{prefix}{name}"] = _SECTION
            values[f"{prefix}{name}.{_NAMES}"] = sorted(value)
            values |= flattened(value, f"{prefix}{name}.")
        else:
            values[f"{prefix}{name}"] = value
    return values


def _settings(config: Any, prefix: str, most: Affects) -> Iterator[tuple[str, Setting]]:
    owner = type(config).__name__ if type(config).__module__.startswith("based_jax.") else None
    if isinstance(config, Task):
        yield f"{prefix}kind", Setting(config.kind, dataclasses.MISSING, most)
    for field in dataclasses.fields(config):
        key = f"{prefix}{field.name}"
        value = getattr(config, field.name)
        level = min(most, affects(field))
        if dataclasses.is_dataclass(value):
            yield key, Setting(_SECTION, field.default if kinds.role_of(field) else None, level)
            yield from _of_section(value, key, level, is_part=bool(kinds.role_of(field)))
        elif isinstance(config, ModelConfig) and isinstance(value, Mapping):
            for name in dict.fromkeys(config.layer_names):  # The others change nothing.
                section = value.get(name, LayerConfig())
                yield from _of_section(section, f"{key}.{name}", level, bool(kinds.role_of(field)))
        elif isinstance(value, Mapping):
            yield f"{key}.{_NAMES}", Setting(sorted(map(str, value)), [], level)
            for name, inner in value.items():
                if dataclasses.is_dataclass(inner):
                    yield from _of_section(
                        inner, f"{key}.{name}", level, bool(kinds.role_of(field))
                    )
                else:
                    yield f"{key}.{name}", Setting(_plain(inner), dataclasses.MISSING, level)
        else:
            default = default_of(field)
            default = default if default is dataclasses.MISSING else _plain(to_fields(default))
            if field.name in ("implementation", "interpret"):  # In a user's mixer too.
                level = Affects.NOTHING
            yield key, Setting(_plain(to_fields(value)), default, level, owner)


def _of_section(
    config: Any, key: str, most: Affects, is_part: bool
) -> Iterator[tuple[str, Setting]]:
    if is_part:
        yield f"{key}.kind", Setting(kinds.class_for(config).kind, dataclasses.MISSING, most)
    yield from _settings(config, f"{key}.", most)


def _plain(value: Any) -> Any:
    """As it will be once it has been stored and read back."""
    return json.loads(json.dumps(storage.finite(value), default=str))


def _kind(kind: Any, exactly: bool) -> Any:
    """A user's class is known by its probe, so that it can move. A script may be renamed."""
    if ":" not in str(kind):
        return kind
    return re.sub(r".*\.py:", "__main__:", kind) if exactly else "a class of your own"


def _keys_of(name: str) -> list[str]:
    if mixer := re.fullmatch(r"(?:mixer|initialiser of) (.*?)(@\w+)?", name):
        return [f"model.mixers.{mixer[1]}.kind"]
    return _PLACES.get(name.partition("'s ")[0].partition("@")[0], [])


def _same_place(key: str, then: Any, now: Any) -> bool:
    if key.endswith(".kind"):
        return _kind(then, exactly=True) == _kind(now, exactly=True)
    if key.endswith("step"):
        return then is None or now is None or then == now
    return then == now or _real_paths(then) == _real_paths(now)


def _real_paths(place: str | list[str] | None) -> list[str]:
    paths = [place] if isinstance(place, str) else place or []
    return [
        path.rstrip("/") if storage.is_remote(path) else os.path.realpath(storage.resolve(path))
        for path in paths
    ]


def _same(then: Any, now: Any) -> bool | None:
    if then is None or now is None:
        return None
    if not (isinstance(then, dict) and isinstance(now, dict)):
        return then == now
    if "values" in then and "values" in now:
        return probes_agree(then, now)
    # Settings, to which a later release may add keys.
    return all(then[key] == now[key] for key in then.keys() & now.keys())


def probes_agree(then: Fields, now: Fields) -> bool:
    """Each row of `values` is the size of some arrays, and then projections of them."""
    sources = then.get("sources", {})
    if any(sources.get(file, digest) != digest for file, digest in now.get("sources", {}).items()):
        return False
    if np.shape(then["values"]) != np.shape(now["values"]):
        return False
    rounded = then.get("16_bit") and then["setting"] != now["setting"]
    allowed = (TOLERANCE_16_BIT if rounded else TOLERANCE) * np.array(then["values"])[:, :1]
    return bool((np.abs(np.subtract(then["values"], now["values"])) <= allowed).all())
