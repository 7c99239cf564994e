"""A model's perplexity, recall, state and decoding speed."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from based_jax.evaluation.api import evaluate
from based_jax.inference import decoding, generation
from based_jax.inference.sampling import Sampler
from based_jax.linearization.recipe import ReportConfig
from based_jax.model.language_model import LanguageModel
from based_jax.model.weights import Blueprint
from based_jax.nn.axes import mesh_of
from based_jax.system import hosts, memory, terminal
from based_jax.tasks.haystacks import DEPTHS, haystack
from based_jax.tokenizers import Tokenizer
from pallas_kernels.errors import UserError
from pallas_kernels.window.ring import Ring

STEPS, ROUNDS = 8, 3


def check(sizes: ReportConfig, tokenizer: Tokenizer) -> None:
    """Raises now what scoring would raise only after the training."""
    if sizes.documents and sizes.length:
        haystack(
            random.Random(0),
            sizes.length - 16,
            list(range(DEPTHS)),
            lambda text: len(tokenizer.encode(text)),
        )


def scores(
    model: LanguageModel, tokenizer: Tokenizer, text: Sequence[str], sizes: ReportConfig
) -> dict[str, Any]:
    """Perplexity on `text`, recall among eight keys with its 95% interval, and the state's size."""
    figures: dict[str, Any] = {}
    if sizes.tokens and sizes.length:
        limits = {"length": sizes.length, "max_tokens": sizes.tokens, "batch_size": 2}
        figures["perplexity"] = evaluate(model, tokenizer, text, **limits)["perplexity"]  # type: ignore[arg-type]
    if sizes.documents and sizes.length:
        asked: Any = {"needle_lengths": [sizes.length], "needle_documents": sizes.documents}
        size = next(n for n in (8, 5, 4, 2, 1) if sizes.documents % n == 0)
        (row,) = evaluate(
            model, tokenizer, needle=True, needle_kinds=["multi"], batch_size=size, **asked
        )["needle"]
        figures |= {"recall": row["accuracy"], "recall_low": row["low"], "recall_high": row["high"]}
    if sizes.state_length:
        figures["state_bytes"] = sum(Blueprint(model.config).state_bytes(sizes.state_length))
    return figures


def decoding_rates(models: Sequence[LanguageModel], sizes: ReportConfig) -> list[float | None]:
    """Tokens a second, with the models taking turns."""
    if not sizes.state_length:
        return [None] * len(models)
    needed = (
        sum(sum(Blueprint(m.config).state_bytes(sizes.state_length)) for m in models)
        * sizes.batch_size
    )
    try:
        memory.check_fits(
            2 * needed / jax.device_count(), "the states to time", "lower report.batch_size"
        )
    except UserError as error:  # No reason to withhold the other figures.
        terminal.warn(f"{error}.")
        needed = 0
    if not needed:
        return [None] * len(models)
    decoders = [_decoder(model, sizes) for model in models]
    times = np.array([[decode() for decode in decoders] for _ in range(1 + ROUNDS)])[1:]
    return hosts.from_first(
        lambda: [sizes.batch_size * STEPS / statistics.median(t) for t in times.T]
    )


def _decoder(model: LanguageModel, sizes: ReportConfig) -> Callable[[], float]:
    """Its caches are only marked as full, since what they hold does not change a step's cost."""
    steps, batch = (1 + ROUNDS) * STEPS, sizes.batch_size
    filled, mesh = max(0, sizes.state_length - steps), model.embedding.get_value()

    def marked(x: Any) -> Any:
        return x._replace(length=x.length + filled) if isinstance(x, Ring) else x

    with mesh_of(mesh):
        model = generation.cast_for_inference(model)
        state = generation.empty_state(model, batch, filled + steps)
        state = jax.tree.map(marked, state, is_leaf=lambda x: isinstance(x, Ring))

    def decode() -> float:
        nonlocal state
        with mesh_of(mesh):
            logits, start = jnp.zeros((batch, model.config.vocab_size)), time.perf_counter()
            rest = jax.random.key(0), STEPS + 1, np.zeros(0, np.int32), Sampler(), STEPS + 1
            *_, state = jax.block_until_ready(decoding.decode(model, state, logits, *rest))
        return time.perf_counter() - start

    return decode
