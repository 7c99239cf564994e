"""Hybrid linear-attention language models.

The names in a package's `__all__` are public; all else is internal.
"""

from typing import TYPE_CHECKING

from pallas_kernels import lazy

if TYPE_CHECKING:
    from based_jax.checkpoints.loading import load, load_tokenizer
    from based_jax.config.loading import load_config
    from based_jax.inference.generation import generate
    from based_jax.mixers.base import Mixer
    from based_jax.model.config import ModelConfig
    from based_jax.model.hybrids import hierarchy_layers, replace_mixers
    from based_jax.model.language_model import LanguageModel
    from based_jax.nn.axes import axis_rules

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

__getattr__, __dir__ = lazy.exports(
    __name__,
    {
        "config.loading": ["load_config"],
        "checkpoints.loading": ["load", "load_tokenizer"],
        "mixers.base": ["Mixer"],
        "model.config": ["ModelConfig"],
        "inference.generation": ["generate"],
        "model.hybrids": ["hierarchy_layers", "replace_mixers"],
        "model.language_model": ["LanguageModel"],
        "nn.axes": ["axis_rules"],
    },
)
