"""`based describe --target` beside training steps that others have measured and published.

Each model is rebuilt here with its source's shapes, batch, mesh and rematerialisation, and compiled
for absent H100s. Needs the `cuda` and `triton` extras, and takes about a quarter of an hour.
"""

import os
import sys
from typing import Any, NamedTuple

from absl import flags

import based_jax
from based_jax.cli.programs.running import run_program


class Published(NamedTuple):
    """A measured step. Those that are `fitted` set the estimate's constants."""

    framework: str
    gpus: int
    tokens_per_second_per_gpu: float
    settings: str
    fitted: bool = False


def _attention(heads: int, more: str = "") -> str:
    mixer = f"model.mixers.attention.heads={heads} model.mixers.attention.rotary_fraction=1"
    return f"model.layers=[attention] {mixer} {more}"


# FLA's 1.3B shapes with Llama 3's vocabulary, as in jax-linear-attention 0.1.0's `presets.py`.
_FLA = (
    "model.width=2048 model.depth=24 model.mlp_width=5632 model.vocab_size=128256 "
    "model.tied_head=false data.length=4096 train.batch_size=16 data.isolate_documents=true "
)
_FLA_TRANSFORMER = _FLA + _attention(32, "model.mixers.attention.kv_heads=8 ")
_WINDOW = (
    "model.layers=[window] model.mixers.window.heads=32 model.mixers.window.kv_heads=8 "
    "model.mixers.window.window=2048 "
)
_DELTA = "model.layers=[gated_deltanet] model.mixers.gated_deltanet.heads=16 "
_MAMBA2 = "model.layers=[mamba2] model.mixers.mamba2.heads=64 model.depth=48 model.mlp=none "
_IN_FOUR = "train.remat=none train.microbatches=4"
# MPT's MLP has two matrices of 4 × width. A SwiGLU of 8/3 × width has the same FLOPs.
_MPT = "model.vocab_size=50368 data.length=2048 mesh.fsdp=8 train.remat=none "

STEPS = {
    # NVIDIA/JAX-Toolbox, docs/frameworks/maxtext: 0.721 s for 16 × 4,096 tokens.
    "Llama 2 7B": Published(
        "JAX",
        8,
        16 * 4096 / 8 / 0.721,
        "model.width=4096 model.depth=32 model.mlp_width=11008 model.vocab_size=32000 "
        "model.tied_head=false data.length=4096 train.batch_size=16 mesh.fsdp=8 "
        + _attention(32, "train.remat=matmuls"),
        fitted=True,
    ),
    # jla-org/jax-linear-attention, docs/results.md.
    "Transformer 1.3B": Published("JAX", 1, 60_178, _FLA_TRANSFORMER + _IN_FOUR, fitted=True),
    "Gated DeltaNet 1.3B": Published("JAX", 1, 42_995, _FLA + _DELTA + "train.remat=full", True),
    "Mamba-2 1.3B": Published("JAX", 1, 38_899, _FLA + _MAMBA2 + "train.remat=full"),
    "Sliding window 1.3B": Published("JAX", 1, 55_188, _FLA + _WINDOW + _IN_FOUR),
    # mosaicml/llm-foundry, scripts/train/benchmarking.
    "MPT 1.3B": Published(
        "PyTorch",
        8,
        45_455,
        _MPT
        + _attention(16, "model.width=2048 model.depth=24 model.mlp_width=5464 ")
        + "train.batch_size=112",
    ),
    "MPT 7B": Published(
        "PyTorch",
        8,
        10_643,
        _MPT
        + _attention(32, "model.width=4096 model.depth=32 model.mlp_width=10920 ")
        + "train.batch_size=48",
    ),
}


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_multi_enum("step", list(STEPS), list(STEPS), "Which to estimate.", values)


def run(values: flags.FlagValues) -> dict[str, Any]:
    return {"rows": [compare(name) for name in values.step]}


def compare(name: str) -> dict[str, Any]:
    step = STEPS[name]
    config = based_jax.load_config("transformer_1b", step.settings.split())
    estimated = based_jax.describe(config, target=f"h100:{step.gpus}")["estimated_step_seconds"]
    tokens = config.train.batch_size * config.length
    measured = tokens / step.gpus / step.tokens_per_second_per_gpu
    return {
        "step": name,
        "framework": step.framework,
        "fitted": step.fitted,
        "measured_s": measured,
        "estimated_s": estimated,
        "ratio": estimated / measured,
    }


if __name__ == "__main__":
    os.environ.update(JAX_PLATFORMS="cpu")
    program = "python -m benchmarks.published_steps"
    raise SystemExit(run_program(program, __doc__, define_flags, run, sys.argv[1:]))
