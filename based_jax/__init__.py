"""Hybrid linear-attention language models.

The names in `__all__`, here and in `based_jax.mixers`, are public; all else is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from based_jax.config.loading import load_config
    from based_jax.loading import load, load_tokenizer
    from based_jax.mixers.base import Mixer
    from based_jax.model.config import ModelConfig
    from based_jax.model.generation import generate
    from based_jax.model.hybrids import hierarchy_layers, replace_mixers
    from based_jax.model.language_model import LanguageModel
    from based_jax.sharding import axis_rules

__all__ = [
    "LanguageModel",
    "Mixer",
    "ModelConfig",
    "axis_rules",
    "generate",
    "hierarchy_layers",
    "load",
    "load_config",
    "load_tokenizer",
    "replace_mixers",
]

# Imported on first use, so that `based --help` does not wait for JAX.
_HOMES = {
    "LanguageModel": "model.language_model",
    "Mixer": "mixers.base",
    "ModelConfig": "model.config",
    "axis_rules": "sharding",
    "generate": "model.generation",
    "hierarchy_layers": "model.hybrids",
    "load": "loading",
    "load_config": "config.loading",
    "load_tokenizer": "loading",
    "replace_mixers": "model.hybrids",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
