"""The configs that ship with the package. Needs no pydantic."""

import pathlib

import yaml

from based_jax.mixers.base import mixer_of_kind
from based_jax.model.config import ModelConfig

_PACKAGE = pathlib.Path(__file__).parent.parent
# The wheel holds them in the package, and a checkout beside it.
FOLDER = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "configs"


def preset_paths() -> dict[str, pathlib.Path]:
    return {path.stem: path for path in sorted(FOLDER.glob("*.yaml"))}


def preset_model(name: str) -> ModelConfig:
    """A preset's model, for benchmarks on machines that have JAX and Flax alone."""
    fields = yaml.safe_load(preset_paths()[name].read_text())["model"]
    fields["mixers"] = {
        name: mixer_of_kind(settings.pop("kind", name)).config_class(**settings)
        for name, settings in fields.get("mixers", {}).items()
    }
    return ModelConfig(**fields)
