"""The tasks of a comparison, at sizes that a laptop learns in seconds."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from based_jax.config.loading import with_overrides
from based_jax.config.schema import Config, DataConfig
from pallas_kernels.errors import UserError

TEXT = "text"
# One size for all, so that they share the programs that draw and update the weights.
LEAST_VOCABULARY = 128


class Ability(NamedTuple):
    title: str
    task: str
    batch_size: int = 16
    settings: tuple[str, ...] = ()


# One wrong state spoils all that follow it, so a rare error grows with the length. A layer that
# cannot track state never stops learning one more position, so it levels off on a larger gain.
_TRACKING = "train.stop_accuracy=0.9995", "train.stop_gain=0.1", "train.min_steps=1200"
_PATIENT = ("train.min_steps=1200",)
ABILITIES = {
    "mqar": Ability(
        "Recall (MQAR)",
        "{kind: mqar, vocab_size: 32, length: 32, pairs: 8, power: 1, filler: collision_free}",
        # Recall is learned suddenly, and some layers first spend a long time at the shortcut.
        settings=("train.min_steps=2000",),
    ),
    "parity": Ability("Parity", "{kind: parity, length: 64}", 8, _TRACKING),
    "s3": Ability("Words over S₃", "{kind: words, symbols: 3, length: 16}", 32, _TRACKING),
    "copying": Ability("Copying", "{kind: copying, vocab_size: 16, length: 64}", 8, _PATIENT),
    "hops": Ability("Two hops", "{kind: hops, steps: 2, size: 6, branches: 1}", 64, _PATIENT),
    TEXT: Ability("Text", "null"),
    "s5": Ability("Words over S₅", "{kind: words, symbols: 5, length: 4}", 128, _TRACKING),
    "selective_copying": Ability("Selective copying", "{kind: selective_copying}"),
    "noisy_recall": Ability("Noisy recall", "{kind: noisy_recall}"),
    "fuzzy_recall": Ability("Fuzzy recall", "{kind: fuzzy_recall}"),
    "reassigned_recall": Ability("Reassigned keys", "{kind: reassigned_recall}"),
}
DEFAULT = "mqar", "parity", "s3", "copying", "hops", TEXT
# A task is trained until it is solved or levels off. Text never does, so it has a fixed budget.
_UNTIL_LEVEL = (
    *("train.steps=8000", "train.min_steps=600", "train.eval_every=100", "train.stop_gain=0.05"),
    *("train.stop_accuracy=0.99", "train.checkpoint_every=2000"),
    *("examples.test=[{}]", "examples.test_count=256"),
)


def named(tasks: Sequence[str]) -> dict[str, Ability]:
    """`all` stands for ours, and `module:Class` for a user's."""
    names = [name for given in tasks for name in (ABILITIES if given == "all" else [given])]
    for name in names:
        if name not in ABILITIES and ":" not in name:
            raise UserError(
                f"unknown task {name!r}; use {', '.join(ABILITIES)}, all or module:Class"
            )
    if not names:
        raise UserError("a comparison needs a task")
    return {name: ABILITIES.get(name) or Ability(name, f"'{name}'") for name in names}


def config_for(name: str, ability: Ability, base: Config, overrides: Sequence[str]) -> Config:
    """`base` on that task. The model's own overrides are already in it."""
    of_tasks = ("task.", "examples.", "train.stop_accuracy")
    overrides = [change for change in overrides if not change.startswith("model.")]
    if name == TEXT:
        return with_overrides(
            base, [change for change in overrides if not change.startswith(of_tasks)]
        )
    own = f"task={ability.task}", f"train.batch_size={ability.batch_size}", *ability.settings
    config = dataclasses.replace(base, data=DataConfig())
    rest = [change for change in overrides if not change.startswith("data.")]
    config = with_overrides(config, [*_UNTIL_LEVEL, *own, *rest])
    assert config.task is not None
    vocab_size = max(LEAST_VOCABULARY, config.task.vocab_size)
    return dataclasses.replace(
        config, model=dataclasses.replace(config.model, vocab_size=vocab_size)
    )
