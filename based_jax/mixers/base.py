"""The convention that every sequence mixer follows, and how configs find their mixer."""

import importlib
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from based_jax.nn.layers import INIT_STD
from based_jax.nn.parts import Parts
from pallas_kernels.errors import UserError

_BY_KIND: dict[str, type["Mixer"]] = {}
_BY_CONFIG: dict[type, type["Mixer"]] = {}


class Mixer(nnx.Module):
    """A causal map from [batch, time, width] to the same shape, with a state for decoding.

    Subclass it as `class Mine(Mixer, config=MyConfig)`, where `MyConfig` is a frozen dataclass,
    and keep the signatures below. A config file then names it as `kind: my_package.module:Mine`.
    """

    kind: ClassVar[str]
    config_class: ClassVar[type]
    sequence_parallel: ClassVar[bool] = False
    """Whether, with time split between devices, only a bounded summary passes between them."""
    takes_key: bool = False
    """Whether, in training, it is called with a random `key=` for dropout of its own."""

    def __init_subclass__(cls, config: type | None = None, kind: str = "", **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if config is not None:
            cls.kind, cls.config_class = kind or f"{cls.__module__}:{cls.__qualname__}", config
            if _BY_CONFIG.get(config, cls).kind != cls.kind:
                owner = _BY_CONFIG[config].__name__
                raise UserError(
                    f"{config.__name__} is {owner}'s; give {cls.__name__} a subclass of it"
                )
            _BY_KIND[cls.kind] = _BY_CONFIG[config] = cls

    def __init__(
        self,
        width: int,
        config: Any,
        *,
        dtype: DTypeLike = jnp.float32,
        output_std: float = INIT_STD,
        rngs: nnx.Rngs,
    ) -> None:
        """`dtype` is the type to compute in; `output_std` initialises the last projection."""
        self.make_layers(config, Parts(width, dtype, output_std, rngs))

    def make_layers(self, config: Any, parts: Parts) -> None:
        """Sets the mixer's layers as attributes, unless its own `__init__` does."""

    def init_state(self, batch_size: int, max_length: int | None = None) -> Any:
        """The state before any token: a pytree whose leaves lead with the batch."""
        raise NotImplementedError

    def __call__(
        self, x: jax.Array, state: Any = None, *, segment_ids: jax.Array | None = None
    ) -> tuple[jax.Array, Any]:
        """Mixes any number of tokens. With no state in, None comes out.

        Segment id 0 is padding, which changes nothing; a change between other ids starts afresh.
        """
        raise NotImplementedError

    def mixing_flops(self, length: int) -> float:
        """Forward FLOPs per token, beyond those of its weight matrices."""
        return 0

    def paper_state_entries(self, length: int) -> int | None:
        """The paper's count of state entries for one sequence, if it gives one."""
        return None


def mixer_of_kind(kind: str, *, may_import: bool = True) -> type[Mixer]:
    """The mixer with a built-in name, or the one at `module:Class`."""
    module, colon, _ = kind.partition(":")
    if kind not in _BY_KIND and colon:
        if not may_import:
            raise UserError(f"the mixer {kind} is not ours; if you trust it, import {module} first")
        try:
            importlib.import_module(module)
        except (ImportError, TypeError, ValueError) as error:
            raise UserError(f"cannot import the mixer {kind}: {error}") from error
    if kind not in _BY_KIND:
        known = ", ".join(sorted(name for name in _BY_KIND if ":" not in name))
        raise UserError(f"unknown mixer {kind!r}; use one of {known}, or module:Class")
    return _BY_KIND[kind]


def is_built_in(mixer: Mixer) -> bool:
    return type(mixer).__module__.startswith(f"{__package__}.")


def mixer_for(config: Any) -> type[Mixer]:
    """The mixer that `config` configures."""
    if type(config) not in _BY_CONFIG:
        raise UserError(f"{config!r} is not a mixer's config, such as TaylorConfig()")
    return _BY_CONFIG[type(config)]
