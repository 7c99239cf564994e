"""Turns a pretrained Transformer into a hybrid, and measures it before and after fine-tuning.

Every third layer is replaced, by a window and by Taylor attention in turn.
"""

from typing import Any, NamedTuple

import numpy as np
from absl import flags
from etils import epath
from flax import nnx

import based_jax
from based_jax import mixers
from based_jax.checkpoints.export import export
from based_jax.config.schema import DataConfig
from based_jax.data.batches import HeldOut, Sequences
from based_jax.data.held_out_sets import summarise
from based_jax.data.sources import open_source
from based_jax.evaluation.perplexity import total_loss
from based_jax.model.hybrids import inherited_settings
from based_jax.model.weights import Blueprint
from based_jax.system.mesh import MeshConfig, make_mesh
from based_jax.training.loop import train
from experiments import program
from pallas_kernels.errors import UserError


class Scale(NamedTuple):
    length: int
    eval_tokens: int | None
    steps: int
    batch_size: int


SCALES = {
    "smoke": Scale(16, 64, 2, 1),
    "laptop": Scale(512, 4096, 30, 1),
    "paper": Scale(2048, None, 2000, 32),
}


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("checkpoint", "HuggingFaceTB/SmolLM2-135M", "The Transformer.", values)
    program.define_text(values)


def run(values: flags.FlagValues, workdir: epath.Path) -> dict[str, Any]:
    scale, mesh = SCALES[values.scale], make_mesh(MeshConfig())
    tokenizer = based_jax.load_tokenizer(values.checkpoint)
    source = open_source([values.eval_data], tokenizer)

    def measure(name: str, model: based_jax.LanguageModel) -> dict[str, Any]:
        sequences = Sequences(source, DataConfig(length=scale.length), model.config.vocab_size)
        held_out = HeldOut(sequences, tokenizer.eos_id, scale.eval_tokens)
        scores = summarise(*total_loss(model, held_out, mesh, scale.batch_size))
        blueprint = Blueprint(model.config)
        states = {
            f"state_bytes_at_{n}": sum(blueprint.state_bytes(n)) for n in (scale.length, 8192)
        }
        return {"model": name, **scores, **states}

    model = based_jax.load(values.checkpoint, mesh=mesh)
    rows = [measure("as loaded", model)]
    replacements = {}
    for turn, index in enumerate(range(1, len(model.blocks), 3)):
        kind = (mixers.WindowConfig, mixers.TaylorConfig)[turn % 2]
        old = model.config.mixers[model.config.layer_names[index]]
        replacements[index] = kind(**inherited_settings(old, kind))
    model = based_jax.replace_mixers(model, replacements, rngs=nnx.Rngs(0))
    rows.append(measure("a third replaced", model))
    if not (workdir / "hybrid" / "config.json").exists():
        export(model, tokenizer, DataConfig(length=scale.length), workdir / "hybrid")
    elif not np.array_equal(
        model.embedding[...], based_jax.load(workdir / "hybrid").embedding[...]
    ):
        raise UserError(f"{workdir} was begun with another --checkpoint; use a new --workdir")
    del model

    settings = [f"train.steps={scale.steps}", f"train.batch_size={scale.batch_size}"]
    settings += ["optimizer.learning_rate=3e-4", f"optimizer.warmup_steps={scale.steps // 10}"]
    config = based_jax.load_config(workdir / "hybrid" / "finetune.yaml", settings)
    program.finished(train(config, workdir / "run", data=values.data))
    rows.append(measure("fine-tuned", based_jax.load(workdir / "run", mesh=mesh)))
    return {"fine_tuning_tokens": scale.steps * scale.batch_size * scale.length, "rows": rows}


if __name__ == "__main__":
    raise SystemExit(program.main("hybrid", __doc__, run, define_flags))
