"""The shape of a language model."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, Literal

from based_jax.blocks.parts import Layer
from based_jax.mixers import AttentionConfig, ParallelConfig
from based_jax.mixers.base import mixer_for, mixer_of_kind
from based_jax.nn import checks, kinds
from based_jax.nn.settings import Affects, setting
from pallas_kernels.errors import UserError

MAX_DEPTH = 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerConfig:
    """What differs in the layers that have one mixer's name. An unset key is the model's.

    Attributes:
        block: their block.
        mlp: their MLP.
        norm: their norms.
        mlp_width: their MLP's hidden width.
    """

    block: Any = kinds.field("block", None)
    mlp: Any = kinds.field("MLP", None)
    norm: Any = kinds.field("norm", None)
    mlp_width: int | None = None

    def __post_init__(self) -> None:
        checks.at_least(1, self, "mlp_width")
        _spell_parts(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A stack of mixers between an embedding and a head.

    Attributes:
        vocab_size: the number of embedding rows, padding rows included.
        width: the width of the residual stream.
        layers: each layer's mixer, by name; with `depth`, a pattern.
        depth: repeats and cuts `layers` to this many.
        mixers: the settings for each name. A name without any is that kind's defaults.
        block: `pre_norm`, `post_norm`, `canon` or `module:Class`. Like the MLP and the norms, it
            may be a section with that `kind` and its settings, or in Python its class or config.
        mlp: `swiglu`; `relu2`; `none`, as in Mamba; `identity`, which keeps the MLP's norm and
            residual as the paper's synthetic experiments do; or `module:Class`.
        mlp_width: the MLP's hidden width; twice `width` if unset.
        norm: `rms`, `layer` or `module:Class`.
        final_norm: the last norm, if it differs.
        per_layer: for a name in `layers`, the `block`, `mlp`, `norm` or `mlp_width` of its layers.
        norm_epsilon: the ε under the norm's root.
        tied_head: uses the embedding as the head.
        learned_positions: adds an embedding for each of this many positions in a document.
        dropout: the rate on each mixer's and MLP's output, in training.
        embedding_dropout: the rate on the embeddings, in training.
        output_std: the deviation at which each branch's last matrix starts; if unset, 0.02 over
            the root of the number of branches.
        init_scale: multiplies every matrix and table as it is drawn. The paper's 0.02 suits a
            width in the thousands; a narrow model can need several times that to start learning.
        dtype: the type to compute in. Weights and the residual stream are float32.
        mlp_bias: gives the MLP's projections biases.
        embedding_scale: multiplies each token's embedding as it enters.
        residual_scale: multiplies each mixer's and MLP's output.
        logit_scale: multiplies the logits.
        base_width: scales first weights, learning rates and logits so that what suits this width
            suits any, by the maximal-update parametrisation. At this width nothing changes.
    """

    vocab_size: int
    width: int
    layers: tuple[str, ...]
    depth: int | None = None
    mixers: Mapping[str, Any] = kinds.field("mixer", {})
    block: Any = kinds.field("block", "pre_norm")
    mlp: Any = kinds.field("MLP", "swiglu")
    mlp_width: int | None = None
    norm: Any = kinds.field("norm", "rms")
    final_norm: Any = kinds.field("norm", None)
    per_layer: Mapping[str, LayerConfig] = dataclasses.field(default_factory=dict, hash=False)
    norm_epsilon: float = 1e-5
    tied_head: bool = True
    learned_positions: int | None = None
    dropout: float = setting(0.0, Affects.TRAINING)
    embedding_dropout: float = setting(0.0, Affects.TRAINING)
    output_std: float | None = setting(None, Affects.TRAINING)
    init_scale: float = setting(1.0, Affects.TRAINING)
    dtype: Literal["float32", "bfloat16"] = setting("float32", Affects.TRAINING)
    mlp_bias: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    base_width: int | None = None

    def __post_init__(self) -> None:
        checks.at_least(1, self, "vocab_size", "width", "depth", "mlp_width", "learned_positions")
        checks.at_least(1, self, "base_width")
        checks.literals(self)
        checks.below_one(self, "dropout", "embedding_dropout")
        checks.at_least(0, self, "norm_epsilon")
        checks.at_least(1e-30, self, "output_std", "init_scale")
        checks.at_least(1e-30, self, "embedding_scale", "residual_scale", "logit_scale")
        if isinstance(self.layers, str) or not len(self.layers) >= 1:
            raise UserError("layers must list at least one mixer, such as [conv, taylor, window]")
        if (self.depth or len(self.layers)) > MAX_DEPTH:
            raise UserError(f"a model has at most {MAX_DEPTH} layers")
        defaults = {
            name: mixer_of_kind(name).config_class()
            for name in self.layers
            if name not in self.mixers
        }
        object.__setattr__(self, "layers", tuple(self.layers))
        object.__setattr__(self, "mixers", {**self.mixers, **defaults})
        for mixer in self.mixers.values():
            mixer_for(mixer)
        _spell_parts(self)
        if unknown := self.per_layer.keys() - self.mixers.keys():
            raise UserError(
                f"per_layer has {min(unknown)!r}, which is no layer's name; use "
                f"{', '.join(dict.fromkeys(self.layers))}"
            )
        given = self.per_layer.items()
        own = {name: LayerConfig(**x) if isinstance(x, Mapping) else x for name, x in given}
        object.__setattr__(self, "per_layer", own)

    def with_kernels(self, implementation: str) -> "ModelConfig":
        """The same model, with every part that has a choice of back end set to this one."""
        return _with_choice(self, {"implementation": implementation, "interpret": False})

    def layer(self, name: str) -> Layer:
        """The parts of the layers with that name."""
        own = self.per_layer.get(name, LayerConfig())
        return Layer(
            mixer=self._at_width(self.mixers[name]),
            block=kinds.config_of("block", own.block or self.block),
            mlp=kinds.config_of("MLP", own.mlp or self.mlp),
            norm=kinds.config_of("norm", own.norm or self.norm),
            mlp_width=own.mlp_width or self.mlp_width or 2 * self.width,
        )

    @property
    def widening(self) -> float:
        """The width over the base width."""
        return self.width / (self.base_width or self.width)

    def _at_width(self, mixer: Any) -> Any:
        """A head that widens with the model divides its scores by its width, and not the root."""
        if self.widening == 1:
            return mixer
        if isinstance(mixer, ParallelConfig):
            inner = {name: self._at_width(one) for name, one in mixer.mixers.items()}
            return dataclasses.replace(mixer, mixers=inner)
        if isinstance(mixer, AttentionConfig) and mixer.head_dim is mixer.score_scale is None:
            return dataclasses.replace(
                mixer, score_scale=(self.widening * self.width / mixer.heads) ** -0.5
            )
        return mixer

    def parts_around_mixers(self) -> list[Any]:
        """The configs of the blocks, MLPs and norms that it uses."""
        layers = map(self.layer, dict.fromkeys(self.layer_names))
        parts = [part for layer in layers for part in (layer.block, layer.mlp, layer.norm)]
        return [*parts, kinds.config_of("norm", self.final_norm or self.norm)]

    @property
    def has_own_parts(self) -> bool:
        """Whether a block, an MLP or a norm is the user's."""
        return not all(map(kinds.is_built_in, self.parts_around_mixers()))

    @property
    def is_built_in(self) -> bool:
        """Whether no part that it uses is the user's."""
        mixers = (self.mixers[name] for name in set(self.layer_names))
        return not self.has_own_parts and all(map(kinds.is_built_in, mixers))

    @property
    def branches(self) -> int:
        """How many mixers and MLPs add to the residual stream."""
        layers = {name: self.layer(name) for name in set(self.layer_names)}
        parts = (part for n in self.layer_names for part in (layers[n].mixer, layers[n].mlp))
        return sum(kinds.class_for(part).kind != "none" for part in parts)

    @property
    def layer_names(self) -> tuple[str, ...]:
        """The mixer's name at every layer."""
        return tuple(itertools.islice(itertools.cycle(self.layers), self.depth or len(self.layers)))

    @property
    def repeats(self) -> int:
        """How many layers each mixer has, on average."""
        return len(self.layer_names) // len(set(self.layer_names))


def _spell_parts(config: Any) -> None:
    """Each part in one way: one of ours at its defaults by its kind, and any other as a config."""
    for field in dataclasses.fields(config):
        role, given = kinds.role_of(field), getattr(config, field.name)
        if role in (None, "mixer") or (given is None and field.default is None):
            continue
        part = kinds.config_of(role, given)
        made = kinds.class_for(part)
        is_usual = kinds.is_ours(made) and part == made.config_class()
        object.__setattr__(config, field.name, made.kind if is_usual else part)


def _with_choice(value: Any, choice: dict[str, Any]) -> Any:
    if isinstance(value, Mapping):
        return {name: _with_choice(inner, choice) for name, inner in value.items()}
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    holding = [
        f.name for f in dataclasses.fields(value) if kinds.role_of(f) or f.name == "per_layer"
    ]
    changes = {name: _with_choice(getattr(value, name), choice) for name in holding}
    if all(hasattr(value, key) for key in choice):
        changes |= choice
    return dataclasses.replace(value, **changes) if changes else value
