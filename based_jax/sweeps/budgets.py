"""Sizes each model of a sweep to a budget of state or of parameters, by turning one key."""

import bisect
import dataclasses
import functools
import math
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from based_jax.config.schema import Config
from based_jax.data.task_data import TaskData
from based_jax.data.training_data import open_data
from based_jax.mixers import ParallelConfig
from based_jax.mixers.base import mixer_for
from based_jax.model.config import ModelConfig
from based_jax.model.weights import Blueprint
from based_jax.nn import kinds
from based_jax.runs.summary import BUDGET_LABELS
from based_jax.sweeps.runner import Point
from based_jax.sweeps.search import nearest_size
from based_jax.testing.subject import Subject
from based_jax.training.metrics import Arithmetic
from pallas_kernels.core.settings import probing
from pallas_kernels.errors import UserError

CLOSE, WORTH_TRIMMING, FIRST = 0.05, 0.01, "first"
MOST_STEPS = 2**31
# The widths of a head that the fused kernels take best come first.
HEAD_GRAINS = 64, 32, 16
FLAGS = {"state_bytes": "--state_key", "parameters": "--parameters_key"}


class Key(NamedTuple):
    """A whole-number field of the model, or of its part at `path`, such as `mixers.taylor`."""

    path: tuple[str, ...]
    field: str

    def __str__(self) -> str:
        return ".".join(["model", *self.path, self.field])

    def value(self, model: ModelConfig) -> int | None:
        return _inside(functools.reduce(_inside, self.path, model), self.field)

    def set(self, model: ModelConfig, size: int) -> ModelConfig:
        return _replaced(model, [*self.path, self.field], size)


WIDTH, MLP_WIDTH = Key((), "width"), Key((), "mlp_width")


def _inside(section: Any, key: str) -> Any:
    return section[key] if isinstance(section, Mapping) else getattr(section, key)


def _replaced(section: Any, keys: list[str], size: int) -> Any:
    key, *rest = keys
    change = {key: _replaced(_inside(section, key), rest, size) if rest else size}
    return (
        {**section, **change}
        if isinstance(section, Mapping)
        else dataclasses.replace(section, **change)
    )


def sized(
    points: Sequence[Point], what: str, budgets: Sequence[int | str], keys: Collection[str]
) -> list[Point]:
    """Each point at each budget of `what`, which is `state_bytes` or `parameters`."""
    if keys and not budgets:
        raise UserError(f"{FLAGS[what]} needs a budget; give --{what} too")
    for name in keys:
        if not any(_named(point.config.model, [name]) for point in points):
            names = (str(k) for p in points for k in _all_keys(p.config.model))
            known = ", ".join(dict.fromkeys(names))
            raise UserError(f"no model has the key {name}; give {FLAGS[what]} among {known}")
    if not budgets:
        return list(points)
    first = _measure(points[0].config, what)(points[0].config.model)
    targets = dict.fromkeys(first if budget == FIRST else int(budget) for budget in budgets)
    result = []
    for point in points:
        key = _named(point.config.model, keys) or _default_key(point, what)
        if str(key) in point.labels:
            raise UserError(f"{key} is both varied and sized; name another with {FLAGS[what]}")
        result += [_fitted(point, what, target, key, bool(keys)) for target in targets]
    return result


def limited(points: Sequence[Point], what: str, budgets: Sequence[int | str]) -> list[Point]:
    """Each point with the steps that spend each budget of `what`, which is `tokens` or `flops`."""

    def spending(config: Config) -> Callable[[int], int]:
        arithmetic = Arithmetic(Blueprint(config.model), open_data(config), config.train.batch_size)
        return lambda steps: int(arithmetic.through(steps)[int(what == "flops")])

    if not budgets:
        return list(points)
    first = spending(points[0].config)(points[0].config.train.steps)
    result = []
    for point in points:
        if point.fixed_steps or "train.steps" in point.labels:
            raise UserError("only one of train.steps, --tokens and --flops can set the steps")
        spent = spending(point.config)
        for target in dict.fromkeys(
            first if budget == FIRST else int(budget) for budget in budgets
        ):
            steps = bisect.bisect(range(1, MOST_STEPS), target, key=spent)
            if not 0 < steps < MOST_STEPS - 1:
                raise UserError(
                    f"a budget of {target:,} {what} is not from 1 to {MOST_STEPS:,} steps"
                )
            train = dataclasses.replace(point.config.train, steps=steps)
            labels = point.labels | {f"{what.removesuffix('s')}_budget": target}
            config = dataclasses.replace(point.config, train=train)
            result.append(point._replace(labels=labels, config=config, fixed_steps=True))
    return result


def state_keys(point: Point) -> list[Key]:
    """Those that a budget of state could turn, in the order of their config's fields."""
    return [key for key in _state_candidates(point)[1] if _moves_state(point.config, key)]


def misses(points: Sequence[Point]) -> list[str]:
    """A sentence for each budget that could not be met closely."""
    return [
        f"{', '.join(str(v) for k, v in point.labels.items() if k not in BUDGET_LABELS.values())} "
        f"cannot meet {what}={fit['budget']:,}: the nearest, at {fit['key']}={fit['size']}, is "
        f"{fit['measured']:,} ({fit['measured'] / fit['budget'] - 1:+.0%}); "
        f"change the budget, or turn another key with {FLAGS[what]}"
        for point in points
        for what, fit in (point.budgets or {}).items()
        if not fit["close"]
    ]


def _fitted(point: Point, what: str, target: int, key: Key, named: bool) -> Point:
    config, measure = point.config, _measure(point.config, what)
    model = _turned(config.model, key, measure, target)
    fit: dict[str, Any] = {"budget": target, "key": str(key), "size": key.value(model)}
    if key == WIDTH and not named and _has_free_mlp(point):
        # Heads must divide the width, so it moves in long steps. The MLP takes up the rest.
        for width in _widths_near(model):
            if trimmed := _trimmed(model, width, measure, target):
                fit |= {"size": width} | (
                    {"mlp_width": trimmed.mlp_width} if trimmed.mlp_width != model.mlp_width else {}
                )
                model = trimmed
                break
    config = dataclasses.replace(config, model=model)
    fits = {}
    # An earlier budget is measured again, since this key may have moved it.
    for name, old in ((point.budgets or {}) | {what: fit}).items():
        measured = _measure(config, name)(model)
        fits[name] = old | {
            "measured": measured,
            "close": abs(measured / old["budget"] - 1) <= CLOSE,
        }
    labels = point.labels | {BUDGET_LABELS[what]: target}
    return point._replace(labels=labels, config=config, budgets=fits)


def _widths_near(model: ModelConfig) -> list[int]:
    """Those at which the fused kernels take its heads, and last its own."""
    mixers = [mixer for _, mixer in _by_priority(model) if mixer_for(mixer).fused]
    heads = [
        mixer.heads
        for mixer in mixers
        if hasattr(mixer, "heads") and not getattr(mixer, "head_dim", None)
    ]
    widths: list[int] = []
    for step in (grain * math.lcm(*heads) for grain in HEAD_GRAINS if heads):
        sides = {model.width // step * step, -(-model.width // step) * step} - {0}
        widths += sorted(sides, key=lambda width: abs(width - model.width))
    return list(dict.fromkeys([*widths, model.width]))


def _trimmed(model: ModelConfig, width: int, measure: Any, target: int) -> ModelConfig | None:
    """At that width, if an MLP within a factor of two of its own then meets the budget."""
    resized = WIDTH.set(model, width)
    try:
        if abs(measure(resized) / target - 1) <= WORTH_TRIMMING:
            return resized
        trimmed = _turned(resized, MLP_WIDTH, measure, target)
    except UserError:
        return None
    share = (trimmed.mlp_width or 0) / (model.mlp_width or 2 * width)
    is_near = width == model.width or abs(measure(trimmed) / target - 1) <= WORTH_TRIMMING
    return trimmed if 0.5 <= share <= 2 and is_near else None


def _turned(model: ModelConfig, key: Key, measure: Any, target: int) -> ModelConfig:
    def at(size: int) -> int | None:
        try:
            resized = key.set(model, size)
            _trace_own_parts(resized)
            return measure(resized)
        except Exception:  # A user's mixer may refuse a size in any way.
            return None

    measure(model)  # What is wrong at every size is raised as it is.
    start = key.value(model) or (2 * model.width if key.field == "mlp_width" else 16)
    size = nearest_size(at, target, start)
    if size is None:
        _trace_own_parts(model)
        raise UserError(f"the model runs at no value of {key}; name another key to turn")
    return key.set(model, size)


def _trace_own_parts(model: ModelConfig) -> None:
    """Ours refuse a bad size when they are built. Another may do so only when it is called."""
    if not model.is_built_in:
        with probing():
            Subject(model, model.width).trace(1, 2)


def _measure(config: Config, what: str) -> Any:
    """As a row does: state is that of the longest test."""
    if what == "parameters":
        return lambda model: Blueprint(model).parameters
    length = config.data.length if config.task is None else TaskData(config).longest_test
    return lambda model: sum(Blueprint(model).state_bytes(length))


def _default_key(point: Point, what: str) -> Key:
    if what == "parameters":
        if not point.budgets:
            return WIDTH
        if _has_free_mlp(point):
            return MLP_WIDTH  # The width would move the state again.
        raise UserError(f"with two budgets and no MLP to resize, give {FLAGS[what]}")
    name, keys = _state_candidates(point)
    if len(keys) == 1:
        return keys[0]
    options = [f"{key.path[-1]}.{key.field}" for key in keys] + ["model.width"]
    raise UserError(
        f"it is not plain which key sets the state of {name}; "
        f"give {FLAGS[what]} as one of {', '.join(options)}"
    )


def _state_candidates(point: Point) -> tuple[str, list[Key]]:
    """The part whose state a budget sets, and its keys that may do so."""
    model = point.config.model
    own = [key for key in _all_keys(model) if key.path and "mixers" not in key.path]
    if keys := [key for key in own if _moves_state(point.config, key)]:
        return "its block", keys
    path, mixer = _by_priority(model)[0]
    if field := mixer_for(mixer).state_key_for(mixer):
        return path[-1], [Key(path, field)]
    keys = [key for key in _all_keys(model) if key.path == path]
    if len(keys) > 1:
        keys = [key for key in keys if _moves_state(point.config, key)]
    return path[-1], keys


def _moves_state(config: Config, key: Key) -> bool:
    measure, model = _measure(config, "state_bytes"), config.model
    now = measure(model)
    return any(measure(_turned(model, key, measure, goal)) != now for goal in (2 * now, now // 2))


def _by_priority(model: ModelConfig) -> list[tuple[tuple[str, ...], Any]]:
    """Each mixer's path and config: a user's own first, and convolutions last."""

    def within(path: tuple[str, ...], mixer: Any) -> list[tuple[tuple[str, ...], Any]]:
        if not isinstance(mixer, ParallelConfig):
            return [(path, mixer)]
        return [x for n, m in mixer.mixers.items() for x in within((*path, "mixers", n), m)]

    def rank(mixer: Any) -> int:
        return mixer_for(mixer).state_rank if kinds.is_built_in(mixer) else -1

    names = dict.fromkeys(model.layer_names)
    mixers = [found for name in names for found in within(("mixers", name), model.mixers[name])]
    return sorted(mixers, key=lambda found: rank(found[1]))


def _named(model: ModelConfig, names: Collection[str]) -> Key | None:
    """The first that the model has. A key may be given by any of its last parts."""
    keys = _all_keys(model)
    return next((k for name in names for k in keys if f".{k}".endswith(f".{name}")), None)


def _all_keys(model: ModelConfig) -> list[Key]:
    parts = _by_priority(model)
    for path in [(), *(("per_layer", name) for name in model.per_layer)]:
        section = functools.reduce(_inside, path, model)
        given = [((*path, key), _inside(section, key)) for key in ("block", "mlp", "norm")]
        parts += [(path, part) for path, part in given if dataclasses.is_dataclass(part)]
    keys = [Key(path, field) for path, part in parts for field in _integers(part)]
    return [*keys, WIDTH, MLP_WIDTH, Key((), "depth")]


def _integers(config: Any) -> list[str]:
    hints = typing.get_type_hints(type(config))
    fields = (field.name for field in dataclasses.fields(config))
    return [name for name in fields if int in (hints[name], *typing.get_args(hints[name]))]


def _has_free_mlp(point: Point) -> bool:
    return (
        point.config.model.mlp not in ("none", "identity") and "model.mlp_width" not in point.labels
    )
