"""Scores on inputs longer than a run was trained on."""

import dataclasses
from collections.abc import Callable, Sequence

from based_jax.config.schema import Config
from based_jax.data.protocol import TrainingData
from based_jax.data.task_data import TaskData
from pallas_kernels.errors import UserError

MOST_FACTOR = 1024


def check(
    config: Config, factors: Sequence[int], open_data: Callable[[Config], TrainingData]
) -> None:
    for factor in factors:
        if type(factor) is not int or not 2 <= factor <= MOST_FACTOR:
            raise UserError(f"longer takes whole factors from 2 to {MOST_FACTOR}, not {factor!r}")
        length = stretched(config, factor, open_data)[1].longest_test
        if length > (config.model.learned_positions or length):
            raise UserError(
                f"a model with {config.model.learned_positions} learned positions cannot read "
                f"{length} tokens; raise model.learned_positions, or leave it unset"
            )


def stretched(
    config: Config, factor: int, open_data: Callable[[Config], TrainingData]
) -> tuple[Config, TrainingData]:
    """With held-out rows `factor` times as long, and fewer of them at once."""
    rows = max(1, config.train.batch_size // config.train.microbatches // factor)
    train = dataclasses.replace(config.train, batch_size=rows, microbatches=1)
    if config.task is None:
        data = dataclasses.replace(config.data, length=factor * config.data.length)
        config = dataclasses.replace(config, data=data, train=train)
        return config, open_data(config)
    tasks = TaskData(config)
    tasks.test = [one._replace(task=one.task.stretched(factor)) for one in tasks.test]
    tasks.longest_test = max(one.task.length for one in tasks.test)
    if (needed := max(one.task.vocab_size for one in tasks.test)) > config.model.vocab_size:
        raise UserError(f"the longer task needs model.vocab_size of at least {needed}; raise it")
    return dataclasses.replace(config, train=train), tasks
