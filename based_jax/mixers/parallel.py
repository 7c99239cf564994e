"""Several mixers that read one input, and whose outputs are summed, as in Falcon-H1 and Hymba."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from based_jax.mixers.attention import AttentionConfig
from based_jax.mixers.base import Mixer, grown_if_larger, mixer_for
from based_jax.mixers.mamba2 import Mamba2Config
from based_jax.mixers.recurrent import run_mixer
from based_jax.nn import kinds
from based_jax.nn.explicit import on_any_mesh
from based_jax.nn.layers import scaled
from based_jax.nn.parts import Parts
from pallas_kernels.errors import UserError

States = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    """Mixers side by side.

    Attributes:
        mixers: the settings of each, by name, as in `model.mixers`. By default they are
            `attention` and `mamba2`.
        input_scales: multiplies the input of the mixers that it names.
        output_scales: multiplies their outputs.
    """

    mixers: Mapping[str, Any] = kinds.field(
        "mixer", {"attention": AttentionConfig(), "mamba2": Mamba2Config()}
    )
    input_scales: Mapping[str, float] = dataclasses.field(default_factory=dict, hash=False)
    output_scales: Mapping[str, float] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not self.mixers or not all(str(name).isidentifier() for name in self.mixers):
            raise UserError("mixers must name at least one, each by a word such as `window`")
        for mixer in self.mixers.values():
            mixer_for(mixer)
        if unknown := {*self.input_scales, *self.output_scales} - set(self.mixers):
            raise UserError(f"there is a scale for {min(unknown)}, which is not among its mixers")
        # So that equal functions have equal configs.
        object.__setattr__(self, "mixers", dict(sorted(self.mixers.items())))
        for key in "input_scales", "output_scales":
            scales = {name: float(x) for name, x in getattr(self, key).items() if x != 1}
            object.__setattr__(self, key, scales)


class Parallel(Mixer[States], kind="parallel", config=ParallelConfig):
    """y = Σ_m b_m mixer_m(a_m x), for the input scales a and the output scales b."""

    sequence_parallel = True  # If each of its own is.

    def make_layers(self, config: ParallelConfig, parts: Parts) -> None:
        self.config = config
        # The sum then starts as large as one mixer's output.
        parts = dataclasses.replace(parts, output_std=parts.output_std * len(config.mixers) ** -0.5)
        self.branches = nnx.Dict({name: parts.mixer(one) for name, one in config.mixers.items()})
        self.takes_key = any(mixer.takes_key for mixer in self.branches.values())

    def init_state(self, batch_size: int, max_length: int | None = None) -> States:
        return {name: m.init_state(batch_size, max_length) for name, m in self.branches.items()}

    def grow_state(self, state: States, wanted: States) -> States:
        return {n: grown_if_larger(m, state[n], wanted[n]) for n, m in self.branches.items()}

    @on_any_mesh
    def __call__(
        self,
        x: jax.Array,
        state: States | None = None,
        *,
        segment_ids: jax.Array | None = None,
        key: jax.Array | None = None,
    ) -> tuple[jax.Array, States | None]:
        total: Any = 0
        states = {}
        for index, name in enumerate(self.config.mixers):
            y, states[name] = run_mixer(
                self.branches[name],
                scaled(x, self.config.input_scales.get(name, 1)),
                state and state[name],
                segment_ids,
                None if key is None else jax.random.fold_in(key, index),
            )
            total += scaled(y, self.config.output_scales.get(name, 1))
        return total.astype(y.dtype), state and states

    def mixing_flops(self, length: int) -> float:
        return sum(mixer.mixing_flops(length) for mixer in self.branches.values())
