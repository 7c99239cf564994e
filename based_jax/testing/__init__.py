"""Checks that a mixer keeps the contracts on which training and decoding rely."""

from based_jax.testing.api import ContractError, check_mixer
from based_jax.testing.causality import causality_fault as causality_fault

__all__ = ["ContractError", "check_mixer"]
