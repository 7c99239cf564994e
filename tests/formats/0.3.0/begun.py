"""The calls that began the work in this folder. Each also resumes it."""

import dataclasses

import jax.numpy as jnp
import optax
from flax import nnx

import based_jax


@dataclasses.dataclass(frozen=True)
class CentredConfig:
    rate: float = 0.5


class Centred(based_jax.RecurrentMixer, config=CentredConfig):
    """It writes to a variable that is not a parameter."""

    def make_layers(self, config, parts):
        self.rate = config.rate
        self.mean = nnx.BatchStat(jnp.zeros(parts.width))
        self.out = parts.output(parts.width)

    def empty_memory(self, batch_size, max_length):
        return jnp.zeros(batch_size)

    def mix(self, x, memory, documents):
        centred = x - self.mean[...]
        self.mean[...] += self.rate * centred.mean((0, 1))
        return self.out(centred), memory


OWN = ["model.layers=mine", "model.mixers.mine.kind=begun:Centred"]
BRIEF = ["model.layers=none,window", "model.per_layer={}", "model.width=8", "optimizer.kind=adamw"]
BRIEF += ["train.steps=4", "train.eval_every=2", "examples.test_count=8", "task.length=4"]


def doubled(model, batch):
    return 2 * batch.cross_entropy(model)


def average(progress):
    old = progress.averaged or progress.weights
    progress.averaged = optax.incremental_update(progress.weights, old, step_size=0.5)


def run(workdir, callbacks=()):
    config = based_jax.load_config("base.yaml", OWN)
    own = {"optimizer": optax.sgd(0.1, momentum=0.9), "objective": doubled, "hooks": [average]}
    return based_jax.train(config, workdir, callbacks=callbacks, **own)


def sweep(workdir):
    return based_jax.sweep("base.yaml", workdir, overrides=OWN, rates=[0.01, 0.02])


def ladder(workdir):
    return based_jax.ladder("base.yaml", workdir, widths=[2, 4, 6, 8], tokens_per_parameter=2)


def compare(workdir):
    few = {"against": ["none"], "tasks": "parity", "seeds": [0, 1], "rates": [0.01, 0.02, 0.04]}
    skip = ["rows", "pieces", "documents", "gradients", "padding", "causality"]
    return based_jax.compare("small_conv", workdir, overrides=BRIEF, skip=skip, workers=0, **few)
