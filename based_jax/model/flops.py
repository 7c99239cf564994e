"""The arithmetic that a model needs, for rates and floors."""

from based_jax.model.weights import Blueprint


def forward_flops(blueprint: Blueprint, length: int, *, head: bool = True) -> float:
    """Per token of a sequence of `length`: the matrices' products, and each mixer's own."""
    matrices = sum(x.size for name, x in blueprint.shapes.items() if name.endswith("kernel"))
    matrices += head * blueprint.shapes["embedding"].size
    return 2 * matrices + sum(block.mixer.mixing_flops(length) for block in blueprint.model.blocks)


def training_flops(blueprint: Blueprint, length: int) -> float:
    """Per token. The backward pass counts twice the forward; rematerialisation does not count."""
    return 3 * forward_flops(blueprint, length)
