"""What the parts of a layer share: how one is declared, and what it is made from."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

from flax import nnx

from based_jax.mixers.base import Mixer
from based_jax.nn import kinds
from based_jax.nn.parts import Parts


class Layer(NamedTuple):
    """The configs of one layer's parts."""

    mixer: Any
    block: Any
    mlp: Any
    norm: Any
    mlp_width: int


@dataclasses.dataclass(frozen=True)
class LayerParts(Parts):
    """`nn.Parts`, and what the model's config says of this layer.

    Attributes:
        index: the layer's place, counted from 0. For the last norm it is `depth`.
        depth: the number of layers.
        layer: the configs of its parts, and its `mlp_width`.
        model: the model's whole config.
    """

    index: int
    depth: int
    layer: Layer
    model: Any

    @property
    def mlp_width(self) -> int:
        return self.layer.mlp_width

    def mixer(self, config: Any = None) -> Mixer:
        """The mixer that `model.layers` names here, or the one that `config` configures."""
        return super().mixer(self.layer.mixer if config is None else config)

    def mlp(self, kind: Any = None) -> Any:
        """The layer's MLP, or one of another kind or config."""
        return self._made(kinds.config_of("MLP", kind or self.layer.mlp))

    def norm(self, kind: Any = None) -> Any:
        """One of the layer's norms, or one of another kind or config."""
        return self._made(kinds.config_of("norm", kind or self.layer.norm))

    def _made(self, config: Any) -> Any:
        return kinds.class_for(config)(config, self)


class LayerPart(nnx.Module):
    """A block, an MLP or a norm. One with no `config=` has the settings of its base, if any."""

    role: ClassVar[str]
    kind: ClassVar[str]
    config_class: ClassVar[type]

    def __init_subclass__(cls, config: type | None = None, kind: str = "", **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if config is None:
            bases = (cls.config_class,) if hasattr(cls, "config_class") else ()
            config = dataclasses.make_dataclass(
                f"{cls.__name__}Config", [], bases=bases, frozen=True
            )
            config.__module__ = cls.__module__
            config.__qualname__ = f"{cls.__qualname__}.config_class"
        if kind or not kinds.is_ours(cls):
            kinds.register(cls, config, kind)

    def __init__(self, config: Any, parts: LayerParts) -> None:
        self.make_layers(config, parts)

    def make_layers(self, config: Any, parts: LayerParts) -> None:
        """Sets its layers and weights as attributes."""
