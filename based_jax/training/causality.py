"""A mixer that sees later tokens trains to a fine loss that means nothing, so we look first."""

from based_jax.mixers.base import is_built_in
from based_jax.model.weights import Blueprint
from based_jax.system import hosts
from based_jax.testing.causality import causality_fault
from pallas_kernels.errors import UserError


def causality_warning(blueprint: Blueprint, length: int, required: bool) -> str | None:
    """What to say if a mixer that is not ours is not causal. Raises that instead if `required`."""
    config, blocks = blueprint.config, blueprint.model.blocks
    layers = zip(config.layer_names, blocks, strict=True)
    names = dict.fromkeys(name for name, block in layers if not is_built_in(block.mixer))
    if not names:
        return None

    def first_fault() -> str | None:
        faults = (causality_fault(config.mixers[name], config.width, length) for name in names)
        return next(filter(None, faults), None)

    if (fault := hosts.from_first(first_fault)) is None:
        return None
    if required:
        raise UserError(f"{fault} Mend it, with `based check`, or unset train.require_causal")
    return (
        f"{fault} A model that sees later tokens can copy its answers, so do not trust these "
        "figures; see `based check`."
    )
