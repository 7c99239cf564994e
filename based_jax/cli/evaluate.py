"""`based eval`."""

import dataclasses
from typing import Any

from absl import flags

from based_jax.cli import common


def define_flags(values: flags.FlagValues) -> None:
    common.define_checkpoint(values)
    flags.DEFINE_multi_string(
        "data", [], "Text to score. Without it, the run's own held-out data.", values
    )
    flags.DEFINE_string("text_field", None, "The key or column that holds the text.", values)
    for name, default, text in (
        ("length", None, "Tokens of context; the training length if unset."),
        ("batch_size", 8, "Sequences scored at once."),
        ("max_tokens", None, "Scores only the first this many tokens."),
    ):
        flags.DEFINE_integer(name, default, text, lower_bound=1, flag_values=values)


def run(values: flags.FlagValues) -> dict[str, Any]:
    from based_jax import hosts
    from based_jax.data.batches import HeldOut, Sequences
    from based_jax.data.sources import open_source
    from based_jax.data.task_data import TaskData
    from based_jax.evaluation.accuracy import accuracy
    from based_jax.evaluation.perplexity import perplexity
    from based_jax.loading import load_stored, load_tokenizer
    from pallas_kernels.errors import UserError

    mesh = common.read_mesh(values)
    model, data, config = load_stored(values.checkpoint, dtype=values.dtype, mesh=mesh)
    if config and config.task and not values.data:
        return accuracy(model, TaskData(config), "test", mesh, values.batch_size)
    paths = values.data or data.eval
    if data.train and not paths:
        raise UserError("the run was trained with no held-out data; give --data")
    tokenizer = load_tokenizer(values.checkpoint)
    data = dataclasses.replace(data, length=values.length or data.length)
    field = values.text_field or data.text_field
    source = open_source(paths, tokenizer, text_field=field, held_out=True)
    sequences = Sequences(source, data, model.config.vocab_size)
    held_out = HeldOut(sequences, tokenizer.eos_id, values.max_tokens)
    return perplexity(model, held_out, mesh, values.batch_size, progress=hosts.is_first())
