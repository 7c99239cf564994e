"""A small model whose predictions depend strongly on its input."""

import functools

import jax
import numpy as np

from based_jax import ModelConfig, mixers
from based_jax.model.weights import Blueprint

CONFIG = ModelConfig(
    vocab_size=40,
    width=16,
    layers=("conv", "taylor", "window", "attention"),
    mixers={
        "taylor": mixers.TaylorConfig(heads=2, feature_dim=4),
        "window": mixers.WindowConfig(heads=2, window=4),
        "attention": mixers.AttentionConfig(heads=2),
    },
)


@functools.cache
def small_model(config=CONFIG):
    blueprint, rng = Blueprint(config), np.random.default_rng(0)

    def draw(name, shape):
        return jax.numpy.float32(name.endswith("gain") + 0.4 * rng.standard_normal(shape))

    return blueprint.build({name: draw(name, x.shape) for name, x in blueprint.shapes.items()})
