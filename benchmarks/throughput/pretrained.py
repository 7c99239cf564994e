"""A real model's prefill, beside `transformers` where that is installed."""

import functools
import importlib.util
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import based_jax
from based_jax.inference import generation
from based_jax.model.flops import forward_flops
from based_jax.model.weights import Blueprint
from benchmarks.throughput.timing import Contender
from pallas_kernels.core.precision import relative_error

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M"


def prefill(length: int) -> Iterator[Contender]:
    """One prompt to its next token's logits. `first_call_s` includes compiling."""
    model = based_jax.load(CHECKPOINT)
    prompt = np.random.default_rng(0).integers(model.config.vocab_size, size=length)
    launches: dict[str, Any] = {
        "ours": lambda: generation.prefill(model, [prompt], generation.SMALLEST_BUCKET)[0]
    }
    if jax.default_backend() == "cpu" and all(
        map(importlib.util.find_spec, ("torch", "transformers"))
    ):
        import transformers

        theirs = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype="float32")
        launches["transformers"] = functools.partial(_last_logits, theirs, prompt)

    flops, ours = length * forward_flops(Blueprint(model.config), length, head=0), None
    for name, launch in launches.items():
        start = time.perf_counter()
        logits = jax.block_until_ready(launch())
        row = {"operation": CHECKPOINT, "phase": "real prefill", "name": name, "length": length}
        row |= {"first_call_s": time.perf_counter() - start}
        if ours is not None:
            row |= {"error": relative_error(ours, jnp.asarray(logits))}
        ours = logits
        yield Contender(row, launch, flops=flops)


def _last_logits(model: Any, prompt: np.ndarray) -> np.ndarray:
    import torch

    with torch.inference_mode():
        return model(torch.from_numpy(prompt[None]), logits_to_keep=1).logits[:, 0].numpy()
