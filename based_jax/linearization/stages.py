"""The two runs of training: each new layer against the teacher's, and then the whole model."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from based_jax.blocks.base import Block
from based_jax.blocks.call import Call
from based_jax.config.schema import Config, DataConfig, DistillConfig, OptimizerConfig, TrainConfig
from based_jax.linearization.recipe import Recipe
from based_jax.model.config import ModelConfig
from based_jax.model.language_model import LanguageModel, embedded
from based_jax.model.lora import LoraConfig
from based_jax.model.weights import Blueprint, Weights
from based_jax.system.compiling import shared
from based_jax.training.distillation import Distillation
from based_jax.training.objectives import Microbatch

MOST_EPOCHS = 2
# These begin as the teacher's layer, so adapters suit all but their own few weights.
_OWN_WEIGHTS = {"window": (), "joined": ("query_map", "key_map", "taylor_bias")}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LayerFit:
    """Each new mixer's squared error, as a share of the teacher's output, on the teacher's input.

    No gradient passes from one layer to another, so all are fitted at once and each alone.
    """

    weights: Weights
    blueprint: Blueprint = dataclasses.field(metadata={"static": True})
    layers: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def __call__(self, model: LanguageModel, batch: Microbatch) -> jax.Array:
        teacher = self.blueprint.build(self.weights)
        follow, error = (
            shared(f, teacher.config.repeats)
            for f in (_follow, jax.checkpoint(_error) if batch.remat != "none" else _error)
        )
        h, errors = embedded(teacher, batch.tokens)[0], []
        for index, block in enumerate(teacher.blocks[: max(self.layers) + 1]):
            h, x, wanted = follow(block, h)
            if index in self.layers:
                errors.append(error(model.blocks[index].mixer, x, wanted))
        return jnp.stack(errors).mean()


def stages(
    recipe: Recipe,
    student: ModelConfig,
    teacher: tuple[Weights, Blueprint],
    layers: Sequence[int],
    data: DataConfig,
    batch_size: int,
    available: float,
) -> dict[str, tuple[Config, Any]]:
    """Each stage's config and objective. `available` is the number of tokens in the data."""
    mixers = tuple(f"blocks.{index}.mixer" for index in layers)
    new = mixers
    if recipe.layer in _OWN_WEIGHTS:
        new = tuple(f"{mixer}.{name}" for mixer in mixers for name in _OWN_WEIGHTS[recipe.layer])

    def config(
        tokens: int, rate: float, adapted: tuple[str, ...], whole: tuple[str, ...]
    ) -> Config:
        steps = max(1, int(min(tokens, MOST_EPOCHS * available)) // (batch_size * recipe.length))
        warmup = min(steps // 16, 200)
        optimizer = OptimizerConfig(learning_rate=rate, warmup_steps=warmup, weight_decay=0.0)
        train = TrainConfig(
            steps=steps,
            batch_size=batch_size,
            microbatches=recipe.microbatches,
            remat=recipe.remat,
            seed=recipe.seed,
            log_every=max(1, min(steps // 24, 10)),
            checkpoint_every=recipe.checkpoint_every,
            keep_checkpoints=1,
            freeze=("*",),
            unfreeze=whole,
        )
        lora = None
        if recipe.lora_rank and adapted:
            lora = LoraConfig(rank=recipe.lora_rank, alpha=2.0 * recipe.lora_rank, targets=adapted)
        return Config(
            model=student, data=data, optimizer=optimizer, train=train, mesh=recipe.mesh, lora=lora
        )

    found: dict[str, tuple[Config, Any]] = {}
    if layers and recipe.fit_tokens:
        adapted = mixers if recipe.lora_rank and new != mixers else ()
        fit = config(recipe.fit_tokens, recipe.fit_rate, adapted, new if adapted else mixers)
        found["fit"] = fit, LayerFit(*teacher, tuple(layers))
    if layers and recipe.distill_tokens:
        distill = config(
            recipe.distill_tokens, recipe.distill_rate, ("blocks",), new + recipe.train
        )
        settings = DistillConfig(teacher="", weight=recipe.teacher_weight)
        found["distill"] = distill, Distillation(*teacher, settings)
    return found


def _follow(block: Block, h: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    h = block.forward(h, call := Call(block))
    x, mixed = call.mixed.get("mixer", (h, h))
    return h, x, mixed.astype(jnp.float32)


def _error(mixer: Any, x: jax.Array, wanted: jax.Array) -> jax.Array:
    return jnp.square(mixer(x)[0] - wanted).sum() / (jnp.square(wanted).sum() + 1e-20)
