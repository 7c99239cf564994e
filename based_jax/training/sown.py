"""What a model's layers leave on it during a training step."""

import jax
import jax.numpy as jnp

from based_jax.model.language_model import LanguageModel
from based_jax.model.weights import Weights, key_bits
from based_jax.nn import variables
from based_jax.training.objectives import Figures


def written(changes: variables.Changes, stored: Weights) -> Weights:
    """The new values of those among the `stored` arrays that a layer has set."""
    values = {variables.name_of(path): key_bits(x.get_value()) for path, x in changes.items()}
    return {name: x.astype(stored[name].dtype) for name, x in values.items() if name in stored}


def figures(model: LanguageModel, changes: variables.Changes, stored: Weights) -> Figures:
    """The mean of each value that was sown, and for an array its root mean square too."""
    found: Figures = {}
    for path, variable in changes.items():
        if (name := variables.name_of(path)) in stored:
            continue
        arrays = [jnp.float32(x) for x in jax.tree.leaves(variable)]
        if path == ("sizes",):
            parts = ["embedding", *(f"blocks.{index}" for index in range(len(model.blocks)))]
            found |= {f"{part}.activation": x for part, x in zip(parts, arrays[0], strict=True)}
        elif arrays:
            found[name] = jnp.stack([x.mean() for x in arrays]).mean()
            if any(x.ndim for x in arrays):
                found[f"{name}.rms"] = (
                    jnp.stack([jnp.square(x).mean() for x in arrays]).mean() ** 0.5
                )
    for index, block in enumerate(model.blocks):
        if (loss := variables.sown_loss(block)) is not None:
            found[f"blocks.{index}.sown_loss"] = loss
    return found
