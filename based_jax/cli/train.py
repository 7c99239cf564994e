"""`based train`."""

import dataclasses
from typing import Any

from absl import flags

from based_jax.cli import common


def define_flags(values: flags.FlagValues) -> None:
    common.define_config(values)
    flags.DEFINE_string(
        "workdir", None, "The run's folder. The same command resumes it.", values, required=True
    )
    flags.DEFINE_multi_string(
        "data",
        [],
        "Text, a token store or token files. Without it, Python's standard library.",
        values,
    )
    flags.DEFINE_multi_string("eval_data", [], "Held-out text.", values)
    text = "Records a profile of three steps, from this one."
    flags.DEFINE_integer("profile_step", None, text, 1, flag_values=values)
    common.define_hosts(values)


def run(values: flags.FlagValues) -> dict[str, Any]:
    from based_jax.training.loop import train

    config = common.read_config(values)
    data = dataclasses.replace(
        config.data,
        train=tuple(values.data or config.data.train),
        eval=tuple(values.eval_data or config.data.eval),
    )
    common.connect_hosts(values)
    config = dataclasses.replace(config, data=data)
    return train(config, values.workdir, profile_step=values.profile_step)
