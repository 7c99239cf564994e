"""What the two papers' bounds say of one model, and where they say nothing."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from based_jax.mixers import SparseConfig
from based_jax.mixers.base import mixer_for
from based_jax.model.config import ModelConfig
from based_jax.model.weights import Blueprint
from based_jax.nn.kinds import with_inner
from based_jax.tasks.composition import MAX_STEPS
from based_jax.theory import information
from based_jax.theory.retrieval import bit_count
from based_jax.theory.theorem import HierarchyTheorem
from pallas_kernels.window.ring import Ring

_BEYOND_ANY_WINDOW = 2**24 + 1


class Bound(NamedTuple):
    """A figure, or None where there is none, and how to read it."""

    value: Any
    meaning: str


def bounds(config: ModelConfig, length: int, steps: int | None = None) -> dict[str, Bound]:
    """For inputs of `length` tokens, and composition of `steps`: by default one more than the
    model has full layers, the first that Theorem 1.1 speaks of.
    """
    blueprint, precision = Blueprint(config), 8 * jnp.dtype(config.dtype).itemsize
    layers = [mixer for name in config.layer_names for mixer in with_inner(config.mixers[name])]
    kinds = _kinds_of_layers(blueprint)
    token_bits, rounds = config.width * precision, kinds.count("attention")
    state_bits, later = (8 * sum(blueprint.state_bytes(n)) for n in (length, 2 * length))
    softmax_last = sorted(layers, key=lambda mixer: hasattr(mixer, "rotary_base"))
    heads = next((mixer.heads for mixer in softmax_last if hasattr(mixer, "heads")), 1)
    dim = config.width // heads
    depth = base_conv_depth(config.vocab_size)
    steps = min(max(2, rounds + 1), MAX_STEPS) if steps is None else steps
    return {
        "token_bits": Bound(token_bits, f"c = Hdp, with H = {heads}, d = {dim}, p = {precision}"),
        "linear_state_bits": Bound(token_bits * (dim + 1), "C = Hd(d + 1)p: the paper's, a layer"),
        "state_bits": Bound(state_bits, "measured, over all layers"),
        "full_attention_rounds": Bound(rounds, "layers that read the whole input"),
        **{
            f"largest_{name}": _largest(name, state_bits, length, grows=later > state_bits)
            for name in information.EXACT_BITS
        },
        "base_conv_depth": Bound(
            depth, "layers that polynomial BaseConv needs for recall; says nothing of other mixers"
        ),
        "sparse_summary_bits": _sparse(layers, length, token_bits),
        **_hierarchy(HierarchyTheorem(steps), length, token_bits, kinds),
    }


def _kinds_of_layers(blueprint: Blueprint) -> list[str]:
    """One that keeps every key counts as full attention, whatever it is made of."""
    config, found = blueprint.config, []
    states = blueprint.state_shapes(_BEYOND_ANY_WINDOW).layers
    for name, state in zip(config.layer_names, states, strict=True):
        kind = mixer_for(config.mixers[name]).kind
        parts = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, Ring))
        is_full = any(isinstance(x, Ring) and x.slots == _BEYOND_ANY_WINDOW for x in parts)
        found.append("attention" if is_full and kind != "sparse" else kind)
    return found


def base_conv_depth(vocab_size: int) -> int:
    """Matching d bits and returning a value has degree 2d + 1, and L layers reach only 2^L."""
    return bit_count(2 * bit_count(vocab_size) + 1)


def _largest(task: str, bits: int, length: int, grows: bool) -> Bound:
    size = information.largest_table(task, bits)
    meaning = f"the largest n with {information.EXACT_BITS[task][0]} ≤ those bits"
    if size >= length:
        return Bound(size, f"{meaning}; rules out nothing at this length")
    return Bound(size, meaning + ("; the state grows with more tokens" if grows else ""))


def _sparse(layers: list[Any], length: int, token_bits: int) -> Bound:
    if len(layers) != 1 or not isinstance(layers[0], SparseConfig):
        return Bound(None, "says nothing: it is about one layer of sparse attention")
    block, read = layers[0].block, layers[0].heads * layers[0].selected
    if read >= length // block:
        return Bound(None, f"says nothing: the heads can read all {length // block} blocks")
    needed = information.log2_value_sets(length, block)
    verdict = "ruled out" if token_bits < needed else "not ruled out"
    return Bound(needed, f"the c that 2-Sum over n values needs, so this model is {verdict}")


def _hierarchy(
    theorem: HierarchyTheorem, length: int, token_bits: int, kinds: list[str]
) -> dict[str, Bound]:
    steps, threshold = theorem.steps, theorem.threshold(length)
    if kinds.count("attention") >= steps or "sparse" in kinds:
        verdict = f"says nothing: it is about {steps - 1} full layers and recurrent ones"
    elif theorem.is_vacuous(length):
        verdict = "vacuous: below the c ≥ 2 that its proof assumes"
    else:
        verdict = "rules this model out" if token_bits <= threshold else "says nothing: c is above"
    instance = theorem.hard_instance(token_bits)
    shown = ["K", "m", "n_1", f"n_{steps - 1}", "prompt"]
    return {
        "theorem_steps": Bound(steps, f"L; {steps + 1} full layers suffice at polylogarithmic c"),
        "theorem_recurrent_layers": Bound(
            theorem.recurrent_layers if steps < 5 else f"2^{3 * steps**2}",
            f"2^(3L²), allowed after each of {steps - 1} full layers",
        ),
        "theorem_exponent": Bound(
            str(theorem.exponent) if steps < 12 else f"2^-{4 * steps + 2}", "2^(-4L-2)"
        ),
        "theorem_threshold": Bound(threshold, verdict),
        "theorem_log2_length": Bound(
            theorem.log2_least_length(token_bits), "log₂ of the first n at which it covers this c"
        ),
        **{f"hard_log2_{key}": Bound(instance[key], "of the proof's instance") for key in shown},
    }
