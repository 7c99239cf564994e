"""The rules that have no output norm and gate of their own, with those of the other rules."""

import dataclasses
from typing import Any

import jax

from based_jax import mixers, nn


class GatedOutput:
    """For a mixer of one head whose last step is its projection `out`."""

    out: Any

    def make_layers(self, config: Any, parts: nn.Parts) -> None:
        super().make_layers(config, parts)  # type: ignore[misc]
        self.last = self.out
        del self.out
        self.out = nn.RMSNorm(parts.width, 1e-5)
        self.output_gate = parts.project(parts.width)

    def __call__(self, x: jax.Array, state: Any = None, **options: Any) -> tuple[jax.Array, Any]:
        y, state = super().__call__(x, state, **options)  # type: ignore[misc]
        return self.last(y * jax.nn.silu(self.output_gate(x))), state


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaylorConfig(mixers.TaylorConfig):
    pass


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedTaylorConfig(mixers.GatedTaylorConfig):
    pass


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearConfig(mixers.LinearConfig):
    pass


class Taylor(GatedOutput, mixers.TaylorAttention, config=TaylorConfig):
    pass


class GatedTaylor(GatedOutput, mixers.GatedTaylor, config=GatedTaylorConfig):
    pass


class Linear(GatedOutput, mixers.LinearAttention, config=LinearConfig):
    pass


GATED: dict[type, type] = {
    mixers.TaylorConfig: TaylorConfig,
    mixers.GatedTaylorConfig: GatedTaylorConfig,
    mixers.LinearConfig: LinearConfig,
}


def gated(config: Any) -> Any:
    """Any other mixer's config is returned as it is."""
    return GATED.get(type(config), type(config))(**dataclasses.asdict(config))
