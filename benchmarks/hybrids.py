"""Each hybrid family at about 100M random parameters, here and in `transformers`, on the CPU.

Both are timed through their own `generate`, in float32, and take turns. Needs PyTorch.
"""

import functools
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from absl import flags
from etils import epath

import based_jax
from based_jax.model.flops import forward_flops
from based_jax.model.weights import Blueprint
from benchmarks.throughput.timing import Contender, Machine
from experiments import program

_SHARED = {"vocab_size": 32768, "hidden_size": 768, "tie_word_embeddings": True}
_ATTENTION = _SHARED | {"num_attention_heads": 12, "num_key_value_heads": 4}


def _layers(other: str, pattern: str) -> dict[str, Any]:
    types = ["full_attention" if letter == "F" else other for letter in pattern]
    return {"layer_types": types, "num_hidden_layers": len(types)}


FAMILIES = {
    "qwen3_5_text": _ATTENTION
    | _layers("linear_attention", "RRRFRRRF")
    | {
        "intermediate_size": 2560,
        "head_dim": 64,
        "linear_num_key_heads": 6,
        "linear_num_value_heads": 6,
    },
    "granitemoehybrid": _ATTENTION
    | _layers("linear_attention", "RRRRRFRRRR")
    | {
        "shared_intermediate_size": 1536,
        "num_local_experts": 0,
        "mamba_n_heads": 24,
        "mamba_d_state": 128,
    },
    "lfm2": _ATTENTION | _layers("conv", "RRFRRFRRFR") | {"intermediate_size": 3456},
    "mamba": _SHARED | {"num_hidden_layers": 20},
    "mamba2": _SHARED | {"num_hidden_layers": 20, "num_heads": 24, "n_groups": 1},
}
# The prompt that is prefilled, the prompt before decoding, the steps decoded, and the rounds.
SCALES = {"smoke": (32, 16, 4, 1), "laptop": (1024, 16, 64, 3), "paper": (4096, 16, 256, 7)}


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_multi_enum("family", list(FAMILIES), list(FAMILIES), "Which to time.", values)
    flags.DEFINE_integer(
        "batch", 1, "The prompts that are decoded together.", 1, flag_values=values
    )


def run(values: flags.FlagValues, workdir: epath.Path) -> dict[str, Any]:
    machine = Machine.probe(2048, "float32")
    return {
        "rows": [
            _compare(name, values.batch, *SCALES[values.scale], machine) for name in values.family
        ]
    }


def _compare(
    name: str, batch: int, long: int, short: int, steps: int, rounds: int, machine: Machine
) -> dict:
    ours, writers = _both(name)
    prompts = np.random.default_rng(0).integers(3, ours.config.vocab_size, (batch, long))
    blueprint, size = Blueprint(ours.config), sum(x.nbytes for x in jax.tree.leaves(ours))
    calls = (prompts[:1], 1), (prompts[:, :short], 1), (prompts[:, :short], 1 + steps)
    flops = long * forward_flops(blueprint, long, head=0)
    contenders = [
        Contender(
            {"name": f"{name} {who}"},
            functools.partial(write, *call),
            flops=flops,
            bytes_moved=size,
        )
        for call in calls
        for who, write in writers.items()
    ]
    rows = machine.race(contenders, rounds)
    prefill, begun, ended = np.reshape([row["steady_s"] for row in rows], (3, 2))
    step, first = (
        (ended - begun) / steps,
        [write(prompts[:, :short], 4) for write in writers.values()],
    )
    return {
        "family": name,
        "parameters": blueprint.parameters,
        "same_ids": first[0] == first[1],
        **dict(zip(("prefill_s", "their_prefill_s"), prefill.tolist(), strict=True)),
        "prefill_floor_s": rows[0]["floor_s"],
        "prefill_speedup": float(prefill[1] / prefill[0]),
        **dict(zip(("step_ms", "their_step_ms"), (1e3 * step).tolist(), strict=True)),
        "step_floor_ms": 1e-6 * size / rows[0]["gb_per_s"],
        "step_speedup": float(step[1] / step[0]),
    }


def _both(
    name: str,
) -> tuple[based_jax.LanguageModel, dict[str, Callable[[np.ndarray, int], list]]]:
    import torch
    import transformers

    torch.manual_seed(0)
    no_stop = {"eos_token_id": None, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(name, **FAMILIES[name], **no_stop)
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        ours = based_jax.load(folder)

    def write_theirs(prompts: np.ndarray, count: int) -> list:
        with torch.inference_mode():
            ids = theirs.generate(torch.from_numpy(prompts), max_new_tokens=count, do_sample=False)
        return ids[:, prompts.shape[1] :].tolist()

    def write_ours(prompts: np.ndarray, count: int) -> list:
        return based_jax.generate(ours, list(prompts), max_new_tokens=count)

    return ours, {"ours": write_ours, "transformers": write_theirs}


if __name__ == "__main__":
    raise SystemExit(program.main("hybrids", __doc__, run, define_flags, package=__package__))
