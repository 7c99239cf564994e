"""A layer that sees later tokens trains to a fine loss that means nothing, so we look first."""

from based_jax.model.config import ModelConfig
from based_jax.nn import kinds
from based_jax.system import hosts
from based_jax.testing.causality import causality_fault
from pallas_kernels.errors import UserError


def causality_warning(config: ModelConfig, length: int, required: bool) -> str | None:
    """What to say if a part that is not ours is not causal. Raises that instead if `required`."""
    mixers = (config.mixers[name] for name in dict.fromkeys(config.layer_names))
    subjects = [mixer for mixer in mixers if not kinds.is_built_in(mixer)]
    subjects += [config] * config.has_own_parts
    if not subjects:
        return None

    def first_fault() -> str | None:
        faults = (causality_fault(subject, config.width, length) for subject in subjects)
        return next(filter(None, faults), None)

    if (fault := hosts.from_first(first_fault)) is None:
        return None
    if required:
        raise UserError(
            f"{fault} Fix it, with `based check`, or if you mean it, set train.require_causal=false"
        )
    return (
        f"{fault} A model that sees later tokens can copy its answers, so do not trust these "
        "figures; see `based check`."
    )
