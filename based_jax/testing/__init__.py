"""Checks that a mixer keeps the contracts on which training and decoding rely."""

from based_jax.testing.api import ContractError, check_mixer, check_model

__all__ = ["ContractError", "check_mixer", "check_model"]
