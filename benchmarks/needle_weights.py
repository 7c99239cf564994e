"""Where a new layer looks while the teacher answers from a needle, and its error there."""

import random
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags
from etils import epath
from flax import nnx

import based_jax
from based_jax import LanguageModel, mixers
from based_jax.model.language_model import embedded
from based_jax.tasks.haystacks import DEPTHS, haystack
from experiments import linearizing, program
from experiments.program import Flags, Row


def define_flags(values: Flags) -> None:
    flags.DEFINE_string("checkpoint", "HuggingFaceTB/SmolLM2-135M", "The teacher.", values)
    flags.DEFINE_list("keep", "7,8,17,18,23,24", "The layers that stay full.", values)


def run(values: Flags, workdir: epath.Path) -> Row:
    scale = linearizing.SCALES[values.scale]
    teacher = based_jax.load(values.checkpoint)
    kept = [int(index) for index in values.keep]
    makers = linearizing.untrained(teacher, kept, scale.window)
    layers = [i for i in linearizing.layers_of(teacher, mixers.AttentionConfig) if i not in kept]
    document = _document(based_jax.load_tokenizer(values.checkpoint), scale.length, scale.window)
    students = {name: make() for name, make in makers.items()}
    return {"rows": measure(teacher, students, layers, *document)}


def measure(
    teacher: LanguageModel,
    students: dict[str, LanguageModel],
    layers: list[int],
    tokens: np.ndarray,
    marks: np.ndarray,
    asked: np.ndarray,
) -> list[Row]:
    """Means over `layers`, their heads and the answers' tokens, all on the teacher's inputs."""
    (places,) = asked.nonzero()
    found: dict[str, list[Any]] = {name: [] for name in ("teacher", *students)}
    h = embedded(teacher, jnp.asarray(tokens)[None])[0]
    for index, block in enumerate(teacher.blocks):
        if index in layers:
            x = block.mixer_norm(h)
            wanted = _look(block.mixer, x, marks)[0][places]
            for name, model in ({"teacher": teacher} | students).items():
                y, weights = _look(model.blocks[index].mixer, x, marks)
                error = np.square(y[places] - wanted).sum() / np.square(wanted).sum()
                far = weights[places, :, 0].mean()
                needle = weights[places, :, asked[places]].mean()
                found[name].append([far, needle, error])
        h = _through(block, h)
    keys = "far_weight", "needle_weight", "error"
    means = {name: np.mean(figures, axis=0).tolist() for name, figures in found.items()}
    return [{"model": name, **dict(zip(keys, row, strict=True))} for name, row in means.items()]


def _document(tokenizer: Any, length: int, window: int) -> tuple[np.ndarray, ...]:
    """Its ids, a mark for the far text and for each needle, and the needle that each token gives.

    Only the needles that lie beyond every question's window are asked for.
    """

    def count(text: str) -> int:
        return len(tokenizer.encode(text))

    text, needles = haystack(random.Random("weights"), length, list(range(DEPTHS)), count)
    far = count(text) - window
    room = 2 * length  # The questions are shorter than the text that holds their needles.
    marks = np.zeros((room, 1 + DEPTHS), np.float32)
    marks[linearizing.SINKS : far, 0] = 1
    asked = np.zeros(room, int)
    for number, needle in enumerate(needles, 1):
        start = text.index(needle.question) + len(needle.question)
        first, last = count(text[:start]), count(text[:start] + needle.answer)
        if last <= far:
            marks[first:last, number] = 1
            text += needle.question
            asked[count(text) - 1 : count(text + needle.answer) - 1] = number
            text += needle.answer + "."
    tokens = np.array(tokenizer.encode(text))
    return tokens, marks[: len(tokens)], asked[: len(tokens)]


@nnx.jit
def _through(block: Any, h: jax.Array) -> jax.Array:
    return block(h)[0]


@nnx.jit
def _look(mixer: Any, x: jax.Array, marks: np.ndarray) -> tuple[jax.Array, jax.Array]:
    """Its output, and each head's weight on the marks, which it reads in place of its values."""
    q, k, v = mixer._heads(x)

    def read(mark: jax.Array) -> jax.Array:
        values = jnp.zeros_like(v).at[..., : mark.shape[-1]].set(mark[:, None])
        return mixer._attend(q, k, values, None, None, **mixer._per_head())[0][0]

    groups = jnp.split(marks, list(range(v.shape[-1], marks.shape[-1], v.shape[-1])), axis=-1)
    return mixer(x)[0][0], jnp.concatenate([read(group) for group in groups], -1)


if __name__ == "__main__":
    raise SystemExit(
        program.main("needle_weights", __doc__, run, define_flags, package="benchmarks")
    )
