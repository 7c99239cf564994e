"""Sizing models: to a task, or to another model's parameters or state."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from based_jax import Config, ModelConfig, describe, load_config
from based_jax.tasks import Task


def fitted(
    preset: str, changes: Sequence[str], task: Task, layers: Sequence[str], **more: Any
) -> Config:
    """With these layers, and just the token ids and positions that the task needs.

    `more` has the settings of layers that the preset lacks.
    """
    config = load_config(preset, changes)
    settings = {**config.model.mixers, **more}
    model = dataclasses.replace(
        config.model,
        layers=tuple(layers),
        depth=None,
        mixers={name: settings[name] for name in layers},
        vocab_size=task.vocab_size,
        learned_positions=task.length,
    )
    return dataclasses.replace(config, model=model, task=task)


def nearest(measure: Callable[[int], int], target: int, start: int = 1) -> int:
    """The size whose measure is closest to `target`, if it grows linearly from `start`."""
    base = measure(start)
    return max(1, start + round((target - base) / (measure(start + 1) - base)))


def parameters(model: ModelConfig) -> int:
    return describe(Config(model=model))["parameters"]


def matched(model: ModelConfig, target: ModelConfig, field: str) -> ModelConfig:
    """`model`, with `field` set to come as near as it can to the target's parameter count."""

    def resized(size: Any) -> ModelConfig:
        return dataclasses.replace(model, **{field: size})

    start = getattr(model, field) or 1
    return resized(nearest(lambda size: parameters(resized(size)), parameters(target), start))
