"""The error for logits that are not numbers, in place of a score or a text made from them."""

from based_jax.model.config import ModelConfig
from pallas_kernels.errors import UserError


def not_finite(config: ModelConfig) -> UserError:
    mend = "its weights are damaged or its training diverged, so use an earlier checkpoint"
    if config.learned_positions is not None:
        mend = (
            f"keep the text, with what is generated, within model.learned_positions "
            f"({config.learned_positions}); if it is, {mend}"
        )
    return UserError(f"the model's logits are NaN or infinite; {mend}")
