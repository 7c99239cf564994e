"""Which layer of a model is the first to show a fault, and what it was given by others."""

import bisect
from collections.abc import Callable
from typing import Any

import jax

from based_jax.model.stack import through
from based_jax.testing.cases import Fault, Raised
from based_jax.testing.rig import Rig


def blamed(rig: Rig, check: Callable[[Rig], Any], fault: Fault) -> Fault:
    """`fault`, with the layer, if the check passes on the output of those before it."""
    if isinstance(fault, Raised):
        return fault
    names, arrays = rig.subject.config.layer_names, rig.arrays

    def fails(count: int) -> bool:
        rig.arrays = arrays | {"kept": arrays["kept"] * 0 + count}
        try:
            check(rig)
        except Fault:
            return True
        finally:
            rig.arrays = arrays
        return False

    index = bisect.bisect(range(len(names)), False, key=fails) - 1
    if index < 0:  # It lies in a state, a sown loss or the last norm, and its own words say more.
        return fault
    block, sharers = _at(rig, index)
    given = ", ".join(f"shared[{name!r}] from layer {layer}" for name, layer in sharers.items())
    words = f"{fault}. The first layer to show it is {index} ({names[index]}, in {block})"
    return Fault(f"{words}, which is given {given}" if given else words)


def _at(rig: Rig, index: int) -> tuple[str, dict[str, int]]:
    """The class of that layer's block, and the last layer to have set each name that it gets."""
    sharers: dict[str, int] = {}
    blocks: list[Any] = []

    def trace(arrays: Any, x: jax.Array) -> None:
        stack: Any = rig.subject.mixer(arrays)
        blocks.extend(stack.blocks)
        before: dict[str, Any] = {}
        for layer, (*_, shared) in enumerate(through(blocks[:index], x, None, None)):
            sharers.update({name: layer for name in shared if shared[name] is not before.get(name)})
            before = shared

    jax.eval_shape(trace, rig.arrays, rig.x)
    return type(blocks[index]).__name__, {} if blocks[index].is_plain else sharers
