"""Do the Taylor layers do work? Trains with and without them on passages that repeat.

Each sequence is one random passage, several times over. Held-out passages are longer than the
windows and convolutions can reach together, so only a global mixer can predict their repeats.
Training has shorter ones too, which teach both models to copy.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import flags
from etils import epath

from based_jax import ModelConfig, load, mixers
from based_jax.config.schema import Config, DataConfig, OptimizerConfig, TrainConfig
from based_jax.data.tokenizers import numerals
from based_jax.model.loss import token_losses
from based_jax.model.weights import Blueprint
from based_jax.system import plotting
from based_jax.training.loop import train
from experiments import program

WORDS = 127
# A convolution and two windows see 2 + 5 + 5 tokens back.
WINDOW = 6


class Scale(NamedTuple):
    passage: int
    copies: int
    steps: int
    batch_size: int


SCALES = {
    "smoke": Scale(16, 2, 3, 8),
    "laptop": Scale(24, 3, 800, 16),
    "paper": Scale(128, 4, 20_000, 64),
}


def passages(scale: Scale, count: int, shortest: int, seed: int) -> np.ndarray:
    """Rows of one length, each a passage of `shortest` to `scale.passage` words, repeated."""
    rng = np.random.default_rng(seed)
    words = rng.integers(WORDS, size=(count, scale.passage))
    periods = rng.integers(shortest, scale.passage + 1, size=(count, 1))
    return np.take_along_axis(words, np.arange(scale.passage * scale.copies) % periods, axis=1)


def model(middle: str) -> ModelConfig:
    """Both have the same parameter count: four heads of d' = 16 are as wide as the model."""
    settings = {
        "taylor": mixers.TaylorConfig(heads=4),
        "window": mixers.WindowConfig(heads=4, window=WINDOW),
    }
    return ModelConfig(
        vocab_size=WORDS + 1, width=64, layers=("conv", middle, "window"), mixers=settings
    )


@plotting.styled()
def draw(curves: dict[str, jax.Array], repeat: slice, path: epath.Path) -> None:
    figure, (axes,) = plotting.new_figure()
    for name, losses in curves.items():
        axes.plot(range(1, len(losses) + 1), losses, label=name)
    axes.axvspan(repeat.start + 1, repeat.stop, color="0.92", label="the repeats")
    axes.set(xlabel="position", ylabel="held-out loss (nats)", title="Passages that repeat")
    figure.legend(loc="outside lower center", ncols=3)
    plotting.save_figure(figure, path)


def run(values: flags.FlagValues, workdir: epath.Path) -> dict[str, Any]:
    scale = SCALES[values.scale]
    corpus, tokenizer = workdir / "passages.txt", workdir / "tokenizer.json"
    lines = passages(scale, scale.steps * scale.batch_size, shortest=2, seed=0)
    program.write_input(corpus, "".join(" ".join(map(str, line)) + "\n" for line in lines))
    program.write_input(tokenizer, numerals(WORDS).to_json())
    held_out = jax.numpy.asarray(passages(scale, 256, shortest=scale.passage, seed=1))
    length = held_out.shape[1]
    repeat = slice(scale.passage - 1, length - 1)

    @jax.jit
    def score(trained: Any) -> tuple[jax.Array, jax.Array]:
        features, labels = trained.hidden(held_out[:, :-1])[0], held_out[:, 1:]
        right = trained.logits(features).argmax(-1) == labels
        return token_losses(trained, features, labels).mean(0), right[:, repeat].mean()

    rows, curves = [], {}
    for name, middle in ("with Taylor", "taylor"), ("a window in its place", "window"):
        config = Config(
            model(middle),
            DataConfig(train=(str(corpus),), tokenizer=str(tokenizer), length=length),
            OptimizerConfig(learning_rate=0.003, warmup_steps=scale.steps // 20),
            TrainConfig(steps=scale.steps, batch_size=scale.batch_size),
        )
        program.finished(train(config, workdir / middle))
        losses, accuracy = score(load(workdir / middle))
        curves[name] = losses
        rows.append(
            {
                "model": name,
                "parameters": Blueprint(config.model).parameters,
                "repeat_loss": float(losses[repeat].mean()),
                "repeat_accuracy": float(accuracy),
            }
        )
    draw(curves, repeat, workdir / "repeats.png")
    return {"chance_loss": math.log(WORDS), "rows": rows}


if __name__ == "__main__":
    raise SystemExit(program.main("repeats", __doc__, run))
