"""What a linearisation would cost, from the teacher's config alone."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from based_jax.config.loading import replacements, with_settings
from based_jax.config.schema import DataConfig
from based_jax.description.rehearsal import lower_step
from based_jax.linearization.recipe import Recipe
from based_jax.linearization.stages import stages
from based_jax.model.flops import forward_flops
from based_jax.model.hybrids import replaced_config
from based_jax.model.weights import Blueprint
from based_jax.system.mesh import make_mesh
from based_jax.training.step import Trainer
from based_jax.weights import loading


def plan(
    source: loading.Source, full_layers: int, dtype: Any, overrides: Sequence[str]
) -> dict[str, Any]:
    """Traces each stage's step. Without `keep`, the last layers stand for those that stay."""
    recipe, config = (
        with_settings(Recipe, {"full_layers": full_layers}, overrides),
        loading.model_config(source, check_head=False),
    )
    teacher, mesh = (
        Blueprint(dataclasses.replace(config, dtype=dtype or config.dtype)),
        make_mesh(recipe.mesh),
    )
    full = recipe.candidates(config)
    layers = [i for i in full if i not in (recipe.keep or full[len(full) - recipe.full_layers :])]
    new = replacements(config, layers, recipe.new_layer)
    student = Blueprint(replaced_config(teacher.config, new))
    size, data = (
        recipe.with_batch().batch_size or 1,
        DataConfig(length=recipe.length),
    )
    # A frozen matrix costs its forward pass and as much again, for its input's gradient.
    mixers = sum(
        2 * x.size
        for name, x in student.shapes.items()
        for i in layers
        if name.startswith(f"blocks.{i}.mixer.")
    )
    mixers += sum(student.model.blocks[i].mixer.mixing_flops(recipe.length) for i in layers)
    each = {
        "fit": forward_flops(teacher, recipe.length, head=0) + 2 * mixers,
        "distill": forward_flops(teacher, recipe.length)
        + 2 * forward_flops(student, recipe.length),
    }
    rows, weights = [], teacher.abstract(mesh)
    for name, (run, objective) in stages(
        recipe, student.config, (weights, teacher), layers, data, size, float("inf")
    ).items():
        lower_step(trainer := Trainer(run, mesh, objective=objective))
        tokens = run.train.steps * size * recipe.length
        trained = sum(trainer.adapted.shapes[weight].size for weight in trainer.trained)
        rows.append(
            {
                "stage": name,
                "steps": run.train.steps,
                "tokens": tokens,
                "trained_parameters": trained,
                "flops": float(tokens * each[name]),
            }
        )
    if not recipe.report.state_length:
        return {"stages": rows}
    before, after = (sum(b.state_bytes(recipe.report.state_length)) for b in (teacher, student))
    return {"state_bytes_before": before, "state_bytes_after": after, "stages": rows}
