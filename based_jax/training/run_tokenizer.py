"""The special tokens that a run trains with, and those that it keeps for generating and scoring."""

import dataclasses

from based_jax.checkpoints.loading import tokenizer_if_stored
from based_jax.checkpoints.restoring import saved_steps
from based_jax.checkpoints.run_folder import RunFolder
from based_jax.config.schema import Config
from based_jax.data import tokenizers
from based_jax.data.protocol import TrainingData
from based_jax.system import terminal


def as_begun(config: Config, run: RunFolder) -> Config:
    """`config`, but if the run has begun, with its own copy of the same tokenizer.

    Its documents then end as they did, whatever the tokenizer's files declare by now.
    """
    if config.task is not None or not _has_begun(run):
        return config
    if not tokenizers.alike(*map(tokenizers.open_tokenizer, (config.data.tokenizer, run.path))):
        return config  # The run refuses it, and says why.
    data = dataclasses.replace(config.data, tokenizer=str(run.path))
    return dataclasses.replace(config, data=data)


def to_keep(data: TrainingData, run: RunFolder, first_weights: str | None) -> tokenizers.Tokenizer:
    """Its prompts open as the training text does, and it stops where its first weights did too."""
    if not data.edge_ids:
        return data.tokenizer
    first, last = data.edge_ids
    special = data.tokenizer.special.as_trained(with_start=first == data.tokenizer.bos_id)
    if last in data.tokenizer.hidden_spellings:  # Text tokenised earlier may end with another.
        special = special.also_ending_at([last])
    origin = str(run.path) if _has_begun(run) else first_weights
    earlier = None if origin is None else tokenizer_if_stored(origin)
    if earlier and tokenizers.alike(earlier, data.tokenizer):
        special = special.also_ending_at(earlier.special.end_ids)
    return tokenizers.with_special(data.tokenizer, special)


def check_first_weights(
    config: Config, data: TrainingData, run: RunFolder, source: str | None
) -> None:
    """Weights that learned other ids would train on, from a loss no better than chance."""
    if source is None or config.task is not None or _has_begun(run):
        return
    if (earlier := tokenizer_if_stored(source)) and not tokenizers.alike(earlier, data.tokenizer):
        terminal.warn(
            f"the first weights, from {source}, had another tokenizer than this run's "
            f"({config.data.tokenizer}); to keep it, set data.tokenizer to their tokenizer.json."
        )


def _has_begun(run: RunFolder) -> bool:
    return bool(saved_steps(run.checkpoints)) and (run.path / tokenizers.FILE_NAME).exists()
