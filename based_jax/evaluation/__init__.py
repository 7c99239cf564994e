"""Measurements of a model. `HarnessModel` is public, and needs the `eval` extra."""

from typing import Any


def __getattr__(name: str) -> Any:
    if name != "HarnessModel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from based_jax.evaluation.harness.adapter import HarnessModel

    return HarnessModel
