"""What surrounds a mixer: blocks, MLPs and norms. Whatever is not in `__all__` is internal."""

from based_jax.blocks import norms, post_norm  # noqa: F401  (Importing them registers their kinds.)
from based_jax.blocks.call import Call
from based_jax.blocks.canon import CanonConfig
from based_jax.blocks.mlps import SwiGLUConfig
from based_jax.blocks.parts import LayerParts

__all__ = ["Call", "CanonConfig", "LayerParts", "SwiGLUConfig"]
