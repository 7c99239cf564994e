"""Whole training steps on the CPU, here and in `transformers`, from the same weights.

A step is the loss, its gradient, clipping and AdamW, in float32. The two take turns. Needs PyTorch.
"""

import tempfile
from typing import Any

import jax
import numpy as np
from absl import flags
from etils import epath

import based_jax
from based_jax.config.schema import Config
from based_jax.data.batches import Batch
from based_jax.model.flops import training_flops
from based_jax.model.weights import weights_of
from based_jax.system.mesh import make_mesh
from based_jax.training.step import Trainer
from benchmarks.throughput.kernels import threaded
from benchmarks.throughput.timing import Contender, Machine
from experiments import program

_SHARED = {"vocab_size": 4096, "hidden_size": 256, "num_hidden_layers": 4}
_ATTENTION = _SHARED | {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64}
FAMILIES: dict[str, Any] = {
    "llama": _ATTENTION | {"intermediate_size": 768},
    "qwen3_5_text": _ATTENTION
    | {
        "intermediate_size": 768,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
    },
    "mamba2": _SHARED | {"num_heads": 8, "n_groups": 1, "state_size": 64, "chunk_size": 64},
}
# The batch, the length and the rounds.
SCALES = {"smoke": (1, 32, 1), "laptop": (2, 1024, 9), "paper": (8, 2048, 9)}
RATE = 1e-4


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_multi_enum("family", list(FAMILIES), list(FAMILIES), "Which to time.", values)


def run(values: flags.FlagValues, workdir: epath.Path) -> dict[str, Any]:
    machine = Machine.probe(2048, "float32")
    return {"rows": [compare(name, *SCALES[values.scale], machine) for name in values.family]}


def compare(name: str, batch: int, length: int, rounds: int, machine: Machine) -> dict[str, Any]:
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **FAMILIES[name], use_cache=False)
    theirs = transformers.AutoModelForCausalLM.from_config(config).train()
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        model = based_jax.load(folder)
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=(batch, length + 1))
    ours, flops = our_step(model, tokens)
    contenders = [
        Contender({"name": f"{name} ours"}, ours, flops=flops),
        Contender({"name": f"{name} transformers"}, _their_step(theirs, tokens), flops=flops),
    ]
    losses = [float(contender.launch()) for contender in contenders]
    mine, other = machine.race(contenders, rounds)
    return {
        "family": name,
        "first_loss": losses[0],
        "their_first_loss": losses[1],
        "step_s": mine["steady_s"],
        "their_step_s": other["steady_s"],
        "floor_s": mine["floor_s"],
        "speedup": other["steady_s"] / mine["steady_s"],
    }


def our_step(model: based_jax.LanguageModel, tokens: np.ndarray) -> tuple[Any, float]:
    """A function that takes one step and returns its loss, and the step's FLOPs."""
    config = Config(model=model.config)
    trainer = Trainer(config, make_mesh(config.mesh, jax.devices()[:1]))
    batch = Batch(*(jax.numpy.asarray(x, "int32") for x in (tokens[:, :-1], tokens[:, 1:])))
    step = threaded(trainer.step, trainer.initial_state(weights_of(model)), batch, RATE)
    length = batch.labels.shape[1]
    return lambda: step()["loss"], batch.labels.size * training_flops(trainer.blueprint, length)


def _their_step(model: Any, tokens: np.ndarray) -> Any:
    import torch

    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    inputs, labels = torch.from_numpy(tokens[:, :-1]), torch.from_numpy(tokens[:, 1:]).flatten()

    def step() -> float:
        loss = torch.nn.functional.cross_entropy(model(inputs).logits.flatten(0, 1), labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


if __name__ == "__main__":
    raise SystemExit(
        program.main("training_steps", __doc__, run, define_flags, package=__package__)
    )
