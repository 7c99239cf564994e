"""What a config amounts to, without allocating it: parameters, state and bounds."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

from based_jax.config.loading import as_config
from based_jax.config.schema import Config
from based_jax.model.config import ModelConfig
from based_jax.model.weights import Blueprint
from based_jax.nn import kinds
from based_jax.theory.limits import bounds
from pallas_kernels.errors import UserError


def describe(
    config: Config | str | os.PathLike,
    *,
    overrides: Sequence[str] = (),
    length: int | None = None,
    composition_steps: int | None = None,
    target: str | None = None,
) -> dict[str, Any]:
    """What `based describe` prints.

    Args:
        config: a config, a preset's name or a YAML file.
        overrides: changes to it, such as `model.width=64`.
        length: the tokens in the state; the config's own length if unset.
        composition_steps: L, for the hierarchy theorem; one more than the full layers if unset.
        target: absent devices, such as `h100:8`, for which to rehearse the training step.
    """
    config = as_config(config, overrides)
    length = config.length if length is None else length
    if length < 1 or (composition_steps is not None and composition_steps < 2):
        raise UserError("length must be at least 1, and composition_steps at least 2")
    blueprint, names = Blueprint(config.model), config.model.layer_names
    state_bytes, blocks = blueprint.state_bytes(length), blueprint.model.blocks
    mixers = [
        {
            "name": name,
            **_around(config.model, name),
            "layers": names.count(name),
            "state_bytes_per_layer": state_bytes[index],
            "paper_formula_entries": _paper_entries(blocks[index], length),
        }
        for index, name in enumerate(names)
        if name not in names[:index]
    ]
    description = {
        "parameters": blueprint.parameters,
        "state_bytes": sum(state_bytes),
        "length": length,
        "layers": list(names),
        "mixers": mixers,
        "bounds": [
            {"name": name, **bound._asdict()}
            for name, bound in bounds(config.model, length, composition_steps).items()
        ],
    }
    if target is None:
        return description
    from based_jax.description.rehearsal import rehearse

    with _environment_kept():
        return description | rehearse(config, target)


def _around(model: ModelConfig, name: str) -> dict[str, str]:
    """A layer's other parts, if any layer's are not the usual ones."""
    used = {kinds.class_for(part).kind for part in model.parts_around_mixers()}
    if not model.per_layer and used <= {"pre_norm", "swiglu", "rms", "layer", "none", "identity"}:
        return {}
    layer = model.layer(name)
    return {key: kinds.class_for(getattr(layer, key)).kind for key in ("block", "mlp", "norm")}


def _paper_entries(block: Any, length: int) -> int | None:
    return block.mixer.paper_state_entries(length) if block.is_plain else None


@contextlib.contextmanager
def _environment_kept() -> Iterator[None]:
    """A rehearsal tells libtpu of a made-up machine, which a later run must not inherit."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
