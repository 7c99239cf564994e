"""What is known of a layer before it is trained: its contracts, and its speed beside the others."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from based_jax.model.config import ModelConfig
from based_jax.model.language_model import LanguageModel
from based_jax.model.weights import Blueprint
from based_jax.testing.api import LENGTH, examine_model
from pallas_kernels.errors import UserError

SPEED_LENGTH, DECODED, DECODED_ROWS, ROUNDS = 1024, 32, 8, 7
# A layer that breaks one of these has scores that mean nothing. The others matter in other uses.
_ESSENTIAL = "outputs", "state", "rows", "causality"


def contracts(model: ModelConfig, skip: Sequence[str]) -> dict[str, Any]:
    report = examine_model(model, None, LENGTH, skip)
    for name in _ESSENTIAL:
        if name in report.faults:
            raise UserError(f"the layer breaks the {name} contract: {report.faults[name]}")
    return {"passed": report.passed, "faults": {name: str(x) for name, x in report.faults.items()}}


def speeds(models: Sequence[ModelConfig]) -> list[dict[str, float]]:
    """Tokens a second on one device, as medians of turns."""
    calls = [_calls(Blueprint(model)) for model in models]
    tokens = {"training": SPEED_LENGTH, "decoding": DECODED * DECODED_ROWS}
    rounds = [
        [{k: _seconds(f) for k, f in own.items()} for own in calls] for _ in range(1 + ROUNDS)
    ]
    return [
        {
            key: n / statistics.median(turn[i][key] for turn in rounds[1:])
            for key, n in tokens.items()
        }
        for i in range(len(models))
    ]


def _calls(blueprint: Blueprint) -> dict[str, Callable[[], Any]]:
    weights = jax.jit(blueprint.initial_weights)(jax.random.key(0))
    learned = {name: weights[name] for name in blueprint.learned}
    tokens = np.random.default_rng(0).integers(blueprint.config.vocab_size, size=(1, SPEED_LENGTH))

    @jax.jit
    @jax.grad
    def gradient(learned: Any, weights: Any, tokens: jax.Array) -> jax.Array:
        return jnp.square(
            blueprint.build(weights | learned).hidden(tokens, jit_blocks=True)[0]
        ).sum()

    @jax.jit
    def decode(model: LanguageModel, tokens: jax.Array) -> Any:
        def step(state: Any, token: jax.Array) -> tuple:
            return model.hidden(token, state=state, jit_blocks=True)[::-1]

        return jax.lax.scan(step, model.init_state(DECODED_ROWS, SPEED_LENGTH), tokens)[1]

    model, few = (
        blueprint.build(weights),
        tokens[0, : DECODED * DECODED_ROWS].reshape(DECODED, -1, 1),
    )
    return {
        "training": lambda: gradient(learned, weights, tokens),
        "decoding": lambda: decode(model, few),
    }


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start
