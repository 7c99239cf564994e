"""What changes with a model's width: its sizes, and under `base_width`, its scales.

That is the maximal-update parametrisation (Yang et al., 2022). At m times the base width, a matrix
whose inputs grow with the width starts 1/√m as large and learns 1/m as fast under Adam, and the
logits are divided by m. `ModelConfig` sees to the logits and to attention's scores.
"""

import dataclasses
from typing import Any

from flax import nnx

from based_jax.mixers import AttentionConfig, ParallelConfig
from based_jax.model.config import ModelConfig
from based_jax.nn.layers import Dense
from based_jax.nn.variables import by_path, name_of
from pallas_kernels.errors import UserError

_GROWING = "embed", "heads", "hidden"
_HEADS = "heads", "kv_heads", "key_heads"


def wide_matrices(model: nnx.Module) -> dict[str, nnx.Variable]:
    """The weights whose inputs grow with the width, as their logical axes tell."""
    kernels = {id(m.kernel) for _, m in nnx.iter_modules(model) if isinstance(m, Dense)}
    found = {}
    for path, weight in by_path(model).items():
        axes = weight.get_metadata().get("axes", ())
        # Any other weight may be a table of channels, unless both of its last axes are named.
        sides = axes[:1] if id(weight) in kernels else axes[-2:] if len(axes) > 1 else ()
        if sides and all(axis in _GROWING for axis in sides):
            found[name_of(path)] = weight
    return found


def scale_first_weights(module: nnx.Module, config: ModelConfig) -> None:
    """Applies `init_scale` to its projections, and `base_width` to its wide matrices."""
    for _, layer in nnx.iter_modules(module) if config.init_scale != 1 else ():
        if isinstance(layer, Dense):
            layer.kernel[...] *= config.init_scale
    for matrix in wide_matrices(module).values() if config.widening != 1 else ():
        if not matrix.get_metadata().get("by_fan_in"):  # That was drawn for its own width.
            matrix[...] *= config.widening**-0.5


def widened(model: ModelConfig, width: int) -> ModelConfig:
    """The same architecture at another width, with its own as the base if it has none."""

    def scaled(size: int | None) -> int | None:
        return size and max(1, round(size * width / model.width))

    def mixer_at(mixer: Any) -> Any:
        if isinstance(mixer, ParallelConfig):
            inner = {name: mixer_at(one) for name, one in mixer.mixers.items()}
            return dataclasses.replace(mixer, mixers=inner)
        sizes = {key: getattr(mixer, key, None) for key in (*_HEADS, "channels")}
        changes = {key: scaled(size) for key, size in sizes.items() if size}
        if any((sizes[key] or 0) * width % model.width for key in _HEADS):
            if any(getattr(mixer, key, None) for key in ("head_dim", "value_dim")):
                raise UserError(
                    f"at width {width}, heads of a set size cannot grow in number with the model; "
                    f"choose a width that is a multiple of {model.width}"
                )
            # The heads widen instead.
            changes = {key: size for key, size in changes.items() if key not in _HEADS}
        elif isinstance(mixer, AttentionConfig):
            changes["head_dim"] = mixer.head_dim or model.width // mixer.heads
        return dataclasses.replace(mixer, **changes)

    return dataclasses.replace(
        model,
        width=width,
        base_width=model.base_width or model.width,
        mlp_width=scaled(model.mlp_width),
        mixers={name: mixer_at(mixer) for name, mixer in model.mixers.items()},
        per_layer={
            name: dataclasses.replace(layer, mlp_width=scaled(layer.mlp_width))
            for name, layer in model.per_layer.items()
        },
    )
