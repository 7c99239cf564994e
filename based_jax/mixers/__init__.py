"""Sequence mixers, one to a file. Whatever is not in `__all__` is internal."""

from based_jax.mixers.attention import Attention, AttentionConfig, WindowAttention, WindowConfig
from based_jax.mixers.canon_attention import CanonAttention, CanonAttentionConfig
from based_jax.mixers.delta_product import DeltaProduct, DeltaProductConfig
from based_jax.mixers.double_gated_conv import DoubleGatedConv, DoubleGatedConvConfig
from based_jax.mixers.gated_conv import GatedConv, GatedConvConfig
from based_jax.mixers.gated_deltanet import GatedDeltaNet, GatedDeltaNetConfig
from based_jax.mixers.gated_taylor import GatedTaylor, GatedTaylorConfig
from based_jax.mixers.gla import GLA, GLAConfig
from based_jax.mixers.h3 import H3, H3Config
from based_jax.mixers.hyena import Hyena, HyenaConfig
from based_jax.mixers.joined import JoinedAttention, JoinedConfig
from based_jax.mixers.kimi_delta import KimiDelta, KimiDeltaConfig
from based_jax.mixers.linear import LinearAttention, LinearConfig
from based_jax.mixers.log_linear import LogLinearAttention, LogLinearConfig
from based_jax.mixers.mamba import Mamba, MambaConfig
from based_jax.mixers.mamba2 import Mamba2, Mamba2Config
from based_jax.mixers.none import NoMixer, NoMixerConfig
from based_jax.mixers.parallel import Parallel, ParallelConfig
from based_jax.mixers.rebased import ReBased, ReBasedConfig
from based_jax.mixers.scalar_decay import ScalarDecay, ScalarDecayConfig
from based_jax.mixers.small_conv import SmallConv, SmallConvConfig
from based_jax.mixers.sparse import SparseAttention, SparseConfig
from based_jax.mixers.taylor import TaylorAttention, TaylorConfig

__all__ = [
    "Attention",
    "AttentionConfig",
    "CanonAttention",
    "CanonAttentionConfig",
    "DeltaProduct",
    "DeltaProductConfig",
    "DoubleGatedConv",
    "DoubleGatedConvConfig",
    "GLA",
    "GLAConfig",
    "GatedConv",
    "GatedConvConfig",
    "GatedDeltaNet",
    "GatedDeltaNetConfig",
    "GatedTaylor",
    "GatedTaylorConfig",
    "H3",
    "H3Config",
    "Hyena",
    "HyenaConfig",
    "JoinedAttention",
    "JoinedConfig",
    "KimiDelta",
    "KimiDeltaConfig",
    "LinearAttention",
    "LinearConfig",
    "LogLinearAttention",
    "LogLinearConfig",
    "Mamba",
    "Mamba2",
    "Mamba2Config",
    "MambaConfig",
    "NoMixer",
    "NoMixerConfig",
    "Parallel",
    "ParallelConfig",
    "ReBased",
    "ReBasedConfig",
    "ScalarDecay",
    "ScalarDecayConfig",
    "SmallConv",
    "SmallConvConfig",
    "SparseAttention",
    "SparseConfig",
    "TaylorAttention",
    "TaylorConfig",
    "WindowAttention",
    "WindowConfig",
]
