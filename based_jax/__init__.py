"""Hybrid linear-attention language models.

The names in a package's `__all__` are public; all else is internal.
"""

from typing import TYPE_CHECKING

from pallas_kernels import lazy
from pallas_kernels.errors import UserError

if TYPE_CHECKING:
    from based_jax import blocks, nn, testing
    from based_jax.blocks.base import Block
    from based_jax.blocks.mlps import MLP
    from based_jax.blocks.norms import Norm
    from based_jax.comparison.api import compare
    from based_jax.config.loading import load_config
    from based_jax.config.schema import Config
    from based_jax.context.api import Context
    from based_jax.data.api import prepare
    from based_jax.description.api import describe
    from based_jax.evaluation.api import evaluate
    from based_jax.inference.generation import generate
    from based_jax.linearization.api import linearize
    from based_jax.mixers.base import Mixer
    from based_jax.mixers.recurrent import RecurrentMixer
    from based_jax.model.config import ModelConfig
    from based_jax.model.hybrids import hierarchy_layers, replace_mixers
    from based_jax.model.language_model import LanguageModel
    from based_jax.nn.axes import axis_rules
    from based_jax.sweeps.api import sweep
    from based_jax.sweeps.ladder import ladder
    from based_jax.training.loop import train
    from based_jax.weights.loading import load, load_tokenizer
    from based_jax.weights.saving import save

__all__ = [
    "MLP",
    "Block",
    "Config",
    "Context",
    "LanguageModel",
    "Mixer",
    "ModelConfig",
    "Norm",
    "RecurrentMixer",
    "UserError",
    "axis_rules",
    "blocks",
    "compare",
    "describe",
    "evaluate",
    "generate",
    "hierarchy_layers",
    "ladder",
    "linearize",
    "load",
    "load_config",
    "load_tokenizer",
    "nn",
    "prepare",
    "replace_mixers",
    "save",
    "sweep",
    "testing",
    "train",
]

__getattr__, __dir__ = lazy.exports(
    __name__,
    {
        "blocks.base": ["Block"],
        "blocks.mlps": ["MLP"],
        "blocks.norms": ["Norm"],
        "weights.loading": ["load", "load_tokenizer"],
        "weights.saving": ["save"],
        "config.loading": ["load_config"],
        "config.schema": ["Config"],
        "context.api": ["Context"],
        "data.api": ["prepare"],
        "evaluation.api": ["evaluate"],
        "inference.generation": ["generate"],
        "linearization.api": ["linearize"],
        "mixers.base": ["Mixer"],
        "mixers.recurrent": ["RecurrentMixer"],
        "model.config": ["ModelConfig"],
        "model.hybrids": ["hierarchy_layers", "replace_mixers"],
        "model.language_model": ["LanguageModel"],
        "nn.axes": ["axis_rules"],
        "comparison.api": ["compare"],
        "sweeps.ladder": ["ladder"],
        "sweeps.api": ["sweep"],
        "description.api": ["describe"],
        "training.loop": ["train"],
    },
    submodules=["blocks", "nn", "testing"],
)
