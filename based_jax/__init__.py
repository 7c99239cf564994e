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
    from based_jax.model.language_model import LanguageModel

__all__ = [
    "LanguageModel",
    "Mixer",
    "ModelConfig",
    "generate",
    "load",
    "load_config",
    "load_tokenizer",
]

# Imported on first use, so that `based --help` does not wait for JAX.
_HOMES = {
    "LanguageModel": "model.language_model",
    "Mixer": "mixers.base",
    "ModelConfig": "model.config",
    "generate": "model.generation",
    "load": "loading",
    "load_config": "config.loading",
    "load_tokenizer": "loading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
