"""Which layers most need to stay full, measured with no training."""

import functools
import random
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from tqdm import tqdm

from based_jax.blocks.base import Block
from based_jax.data.token_files import TokenSource
from based_jax.linearization.recipe import Recipe
from based_jax.model.hybrids import replaced
from based_jax.model.language_model import LanguageModel, embedded, features_of
from based_jax.model.loss import by_slices, sliced_logits
from based_jax.nn.axes import constrain, replicate
from based_jax.system import hosts
from based_jax.system.mesh import BatchLayout
from based_jax.tasks.haystacks import repeated_list
from based_jax.tokenizers import Tokenizer

Round = dict[int, float]
"""For each layer that is still full, the divergence from the teacher if it is windowed too."""
LEAST_PROBE = 256


def probes(recipe: Recipe, tokenizer: Tokenizer, text: TokenSource, rows: int) -> np.ndarray:
    """By turns, a list that is repeated from beyond the window, and a stretch of the text."""
    rng, opening = random.Random(recipe.seed), list(tokenizer.special.opening)
    length = min(recipe.length, max(LEAST_PROBE, 3 * recipe.window), len(text))

    def listed() -> list[int]:
        sample = tokenizer.encode(repeated_list(rng, 8))
        return tokenizer.encode(repeated_list(rng, 1 + 8 * length // len(sample)))

    def stretch() -> list[int]:
        start = rng.randrange(len(text) - length + 1)
        return text.tokens(start, start + length).tolist()

    made = ((listed, stretch)[row % 2]() for row in range(rows))
    return np.array([np.resize(opening + ids, length) for ids in made], np.int32)


def order(rounds: Sequence[Round]) -> list[int]:
    """The layers, the most needed first: by the last round that each reached, then by its harm."""
    ranked = (sorted(harms, key=harms.__getitem__, reverse=True) for harms in reversed(rounds))
    return list(dict.fromkeys(layer for layers in ranked for layer in layers))


def further_rounds(
    teacher: LanguageModel,
    full: list[int],
    done: Sequence[Round],
    recipe: Recipe,
    tokens: np.ndarray,
    mesh: Mesh,
) -> Iterator[Round]:
    """Each round windows the less needed half, so that of two layers with one job, one stays."""
    sizes = [len(full)]
    while sizes[-1] > 2:
        sizes.append(-(-sizes[-1] // 2))
    windowed = replaced(teacher, dict.fromkeys(full, recipe.new_window), nnx.Rngs(0))[0].blocks
    layout, rounds = BatchLayout(mesh, len(tokens)), list(done)
    bar = tqdm(None, "choosing layers", sum(sizes[len(done) :]), disable=not hosts.is_first())
    for size in sizes[len(done) :]:
        kept, harms = order(rounds)[:size] if rounds else full, {}
        blocks = [
            windowed[i] if i in full and i not in kept else b for i, b in enumerate(teacher.blocks)
        ]
        with jax.set_mesh(mesh):
            h = _embed(teacher, layout.place(tokens[layout.rows]))
            wanted = functools.reduce(_through, teacher.blocks, h)
            for index, block in enumerate(blocks):
                if index in kept:
                    got = functools.reduce(_through, [windowed[index], *blocks[index + 1 :]], h)
                    harms[index] = float(_divergence(teacher, got, wanted))
                    bar.update()
                h = _through(h, block)
        rounds.append(harms)
        yield harms
    bar.close()


@jax.jit
def _embed(model: LanguageModel, tokens: jax.Array) -> jax.Array:
    return constrain(embedded(model, tokens)[0], "batch", "time", None)


@jax.jit
def _through(h: jax.Array, block: Block) -> jax.Array:
    return constrain(block(h)[0], "batch", "time", None)


@jax.jit
def _divergence(model: LanguageModel, got: jax.Array, wanted: jax.Array) -> jax.Array:
    def of_slice(*features: Any) -> jax.Array:
        ours, theirs = (jax.nn.log_softmax(sliced_logits(model, x)) for x in features)
        return (jax.numpy.exp(theirs) * (theirs - ours)).sum(axis=-1)

    features = (features_of(model, h) for h in (got, wanted))
    return replicate(by_slices(of_slice, 2 * model.config.vocab_size, *features).mean())
