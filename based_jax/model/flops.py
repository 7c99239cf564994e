"""The arithmetic that a model needs, for rates and floors."""

from flax import nnx

from based_jax.mixers.base import Mixer
from based_jax.model.weights import Blueprint


def forward_flops(blueprint: Blueprint, length: int, *, head: float = 1) -> float:
    """Per token of a sequence of `length`: the matrices' products, and each mixer's own.

    `head` is the share of the tokens that need logits.
    """
    matrices = sum(x.size for name, x in blueprint.shapes.items() if name.endswith("kernel"))
    mixing = sum(block.mixing_flops(length) for block in blueprint.model.blocks)
    return 2 * (matrices + head * blueprint.shapes["embedding"].size) + mixing


def training_flops(blueprint: Blueprint, length: int, *, head: float = 1) -> float:
    """Per token. The backward pass counts twice the forward; rematerialisation does not count."""
    return 3 * forward_flops(blueprint, length, head=head)


def kernel_flops(blueprint: Blueprint, length: int) -> float:
    """Per token: the part of `forward_flops` that fused kernels can take."""
    modules = (module for _, module in nnx.iter_modules(blueprint.model))
    return sum(m.mixing_flops(length) for m in modules if isinstance(m, Mixer) and m.fused)
