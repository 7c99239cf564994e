"""Flags that several commands share. Commands import JAX only when they run, so help is quick."""

from typing import TYPE_CHECKING

from absl import flags

if TYPE_CHECKING:
    from based_jax.config.schema import Config


def define_config(values: flags.FlagValues) -> None:
    flags.DEFINE_string("config", None, "A preset's name or a YAML file.", values, required=True)
    flags.DEFINE_multi_string("set", [], "Overrides, such as train.steps=100.", values)


def read_config(values: flags.FlagValues) -> "Config":
    from based_jax.config.loading import load_config

    return load_config(values.config, values.set)


def define_checkpoint(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "checkpoint", None, "A run's folder, a model's folder or a hub id.", values, required=True
    )
    flags.DEFINE_enum(
        "dtype", None, ["float32", "bfloat16"], "The type to compute in, if not its own.", values
    )
