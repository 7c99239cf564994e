"""The convention that every sequence mixer follows."""

from collections.abc import Iterator
from typing import Any, ClassVar, Generic, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from based_jax.nn import kinds
from based_jax.nn.layers import INIT_STD
from based_jax.nn.parts import Parts
from based_jax.nn.softmax import with_caches_grown
from based_jax.nn.variables import name_of

State = TypeVar("State")


class Mixer(nnx.Module, Generic[State]):
    """A causal map from [batch, time, width] to the same shape, with a state for decoding.

    Subclass it as `class Mine(Mixer, config=MyConfig)`, where `MyConfig` is a frozen dataclass,
    and keep the signatures below. A config file then names it as `kind: my_package.module:Mine`.
    `Mixer[MyState]` gives the state's type. `RecurrentMixer` handles padding and documents for you.
    """

    role: ClassVar[str] = "mixer"
    kind: ClassVar[str]
    config_class: ClassVar[type]
    sequence_parallel: ClassVar[bool] = False
    """Whether, with time split between devices, only a bounded summary passes between them."""
    state_key: ClassVar[str | None] = None
    """The field of its config that a sweep turns to meet a budget of state."""
    state_rank: ClassVar[int] = 0
    """Of a model's mixers, that sweep turns the one with the lowest rank."""
    fused: ClassVar[bool] = False
    """Whether its `mixing_flops` run in a fused kernel on an accelerator, at any usual setting."""
    takes_key: bool = False
    """Whether, in training, it is called with a random `key=` for dropout of its own."""

    def __init_subclass__(cls, config: type | None = None, kind: str = "", **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if config is not None:
            kinds.register(cls, config, kind)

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

    def init_state(self, batch_size: int, max_length: int | None = None) -> State:
        """The state before any token: a pytree whose leaves lead with the batch."""
        raise NotImplementedError

    def __call__(
        self, x: jax.Array, state: State | None = None, *, segment_ids: jax.Array | None = None
    ) -> tuple[jax.Array, State | None]:
        """Mixes any number of tokens. With no state in, None comes out.

        Segment id 0 is padding, which changes nothing; a change between other ids starts afresh.
        """
        raise NotImplementedError

    def grow_state(self, state: State, wanted: State) -> State:
        """`state` in the shapes of `wanted`, which are those for a larger `max_length`.

        A cache of `nn.attention` grows without it.
        """
        return with_caches_grown(state, wanted, self.kind)

    @classmethod
    def state_key_for(cls, config: Any) -> str | None:
        """`state_key`, for a mixer in which it depends on the config."""
        return cls.state_key

    @classmethod
    def implied_settings(cls, config: Any, width: int) -> dict[str, Any]:
        """What each field stands for when it is None, so that two spellings compare as equal."""
        return {}

    @classmethod
    def unused_settings(cls, config: Any) -> list[str]:
        """The fields of the parts that `config` switches off."""
        return []

    @classmethod
    def inherited_settings(cls, old: Any) -> dict[str, Any]:
        """The fields with which it takes over most weights of the layer that `old` configures."""
        shared = hasattr(old, "heads") and hasattr(cls.config_class, "heads")
        return {"heads": old.heads} if shared else {}

    def mixing_flops(self, length: int) -> float:
        """Forward FLOPs per token, beyond those of its weight matrices."""
        return 0

    def paper_state_entries(self, length: int) -> int | None:
        """The paper's count of state entries for one sequence, if it gives one."""
        return None


def mixer_of_kind(kind: str, *, may_import: bool = True) -> type[Mixer]:
    return kinds.of_kind("mixer", kind, may_import=may_import)


def mixer_for(config: Any) -> type[Mixer]:
    """The mixer that `config` configures."""
    return kinds.class_for(config, "mixer")


def mixers_in(module: nnx.Module, path: tuple = ()) -> Iterator[tuple[str, Mixer]]:
    """The outermost mixers inside it, with their paths."""
    for key, child in nnx.iter_children(module):
        if isinstance(child, Mixer):
            yield name_of((*path, key)), child
        elif isinstance(child, nnx.Module):
            yield from mixers_in(child, (*path, key))


def grown_if_larger(owner: Any, state: Any, wanted: Any) -> Any:
    """Calls `owner.grow_state`, unless the shapes are those wanted."""
    same = jax.tree.map(jnp.shape, state) == jax.tree.map(lambda x: x.shape, wanted)
    return state if same else owner.grow_state(state, wanted)


def in_place_of(old: Any, mixer: type[Mixer], given: dict[str, Any]) -> dict[str, Any]:
    """The settings of a `mixer` that replaces a layer whose config is `old`."""
    settings = mixer.inherited_settings(old) | given
    heads, kv_heads = settings.get("heads", 0), settings.get("kv_heads") or 1
    if "kv_heads" not in given and isinstance(heads, int) and heads % kv_heads:
        del settings["kv_heads"]
    return settings
