"""Flags that several commands share. Commands import JAX only when they run, so help is quick."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from absl import flags

from pallas_kernels.errors import UserError

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from based_jax.config.schema import Config


def define_config(values: flags.FlagValues) -> None:
    flags.DEFINE_string("config", None, "A preset's name or a YAML file.", values, required=True)
    flags.DEFINE_multi_string("set", [], "Overrides, such as train.steps=100.", values)


def read_config(values: flags.FlagValues) -> "Config":
    from based_jax.config.loading import load_config

    return load_config(values.config, values.set)


def define_data(values: flags.FlagValues, test: bool = False) -> None:
    text = "Text, a token store or token files. Without it, Python's standard library."
    flags.DEFINE_multi_string("data", [], text, values)
    flags.DEFINE_multi_string("eval_data", [], "Held-out text.", values)
    if test:
        flags.DEFINE_multi_string("test_data", [], "Text to report on; it chooses nothing.", values)
    define_format(values)


def define_format(values: flags.FlagValues, ids: bool = True) -> None:
    names = ["auto", "text", "jsonl", "csv", "tsv", "parquet", "fasta"]
    text = "The data's format, where its files' names do not say."
    flags.DEFINE_enum("format", None, names + ids * ["uint16", "uint32", "uint64"], text, values)


def define_special_tokens(values: flags.FlagValues) -> None:
    text = "How text that spells a special token is read: as text, or as that token."
    flags.DEFINE_enum("special_tokens", None, ["text", "tokens"], text, values)


def with_data(values: flags.FlagValues, config: "Config") -> "Config":
    """`config`, with the text that the flags name."""
    from based_jax.config.loading import with_paths

    names = {"train": "data", "eval": "eval_data", "test": "test_data", "format": "format"}
    given: Any = {key: getattr(values, flag, None) for key, flag in names.items()}
    return with_paths(config, **given)


def define_shares(values: flags.FlagValues) -> None:
    """How a sweep is spread over machines, and within one."""
    flags.DEFINE_integer("count", 1, "Machines that share the sweep.", 1, flag_values=values)
    flags.DEFINE_integer("index", 0, "Which of them this is, from 0.", 0, flag_values=values)
    text = "Trains a task's rates and seeds as one vmap; `auto` does on one accelerator."
    flags.DEFINE_enum("together", "auto", ["auto", "yes", "no"], text, values)
    define_hosts(values)
    define_preemption(values)


def define_preemption(values: flags.FlagValues) -> None:
    text = "The exit status when SIGTERM leaves work to do, so that a scheduler can requeue it."
    flags.DEFINE_integer("preempted_status", 0, text, 0, 255, values)


def define_checkpoint(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "checkpoint", None, "A run's folder, a model's folder or a hub id.", values, required=True
    )
    flags.DEFINE_enum(
        "dtype", None, ["float32", "bfloat16"], "The type to compute in, if not its own.", values
    )
    flags.DEFINE_multi_string("set", [], "The mesh, such as mesh.tensor=4.", values)
    define_hosts(values)


def define_hosts(values: flags.FlagValues) -> None:
    flags.DEFINE_enum(
        "cluster", None, ["tpu", "slurm"], "Finds the other hosts of such a job.", values
    )
    flags.DEFINE_string("coordinator", None, "HOST:PORT of process 0, to name it yourself.", values)
    for name, text in ("num_processes", "How many there are."), ("process_id", "Which this is."):
        flags.DEFINE_integer(name, None, f"With --coordinator. {text}", 0, flag_values=values)


def connect_hosts(values: flags.FlagValues) -> None:
    from based_jax.system import cluster, storage

    cluster.connect(values.cluster, values.coordinator, values.num_processes, values.process_id)
    if "workdir" in values:
        cluster.share_compilations(storage.resolve(values.workdir))


def read_mesh(values: flags.FlagValues) -> "Mesh":
    """Joins the other hosts, and arranges all their devices as `--set` says."""
    from based_jax.config.loading import mesh_config
    from based_jax.system.mesh import make_mesh

    config = mesh_config(values.set)
    connect_hosts(values)
    return make_mesh(config)


def numbers(values: flags.FlagValues, name: str, kind: Callable[[str], Any]) -> list[Any]:
    try:
        return [kind(text) for text in getattr(values, name)]
    except ValueError as error:
        raise UserError(f"--{name} takes numbers with commas between: {error}") from None
