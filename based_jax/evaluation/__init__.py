"""Measurements of a model. `HarnessModel` is public, and needs the `eval` extra."""

from typing import TYPE_CHECKING

from pallas_kernels import lazy

if TYPE_CHECKING:
    from based_jax.evaluation.harness.adapter import HarnessModel

__all__ = ["HarnessModel"]

__getattr__, __dir__ = lazy.exports(__name__, {"harness.adapter": __all__})
