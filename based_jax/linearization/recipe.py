"""How a Transformer is to be linearised."""

import dataclasses
from typing import Any

from based_jax.config.schema import Markers
from based_jax.mixers import AttentionConfig
from based_jax.model.config import ModelConfig
from based_jax.model.language_model import Remat
from based_jax.nn import checks, kinds
from based_jax.nn.settings import Affects, setting
from based_jax.system.mesh import MeshConfig, batch_shards, make_mesh
from pallas_kernels.errors import UserError


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReportConfig:
    """What the report measures. A size of 0 leaves that figure out.

    Attributes:
        length: the context for perplexity and recall.
        tokens: the tokens on which perplexity is scored.
        documents: the documents for recall, each with eight questions.
        state_length: the tokens in the state whose size and speed are measured.
        batch_size: the sequences that are decoded together.
    """

    length: int = 2048
    tokens: int = 8192
    documents: int = 8
    state_length: int = 8192
    batch_size: int = 8

    def __post_init__(self) -> None:
        checks.at_least(0, self, "length", "tokens", "documents", "state_length", "batch_size")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults suit a model of about 100M parameters on a laptop.

    Attributes:
        full_layers: how many layers of full attention stay.
        keep: which those are, counted from 0. If empty, they are chosen by measurement.
        layer: what the others become: `window`, with sinks, or `joined`, which adds Taylor. Any
            other mixer's kind will do too, or `module:Class`.
        mixer: settings of that mixer, as in `{key_dim: 32}`. It takes its heads from the teacher.
        window: the keys in their window.
        sinks: the first keys, which they keep too.
        feature_dim: d', for a joined layer.
        subtract_mean: that setting of a joined layer.
        length: the tokens in a training sequence.
        batch_size: the sequences in a step; if unset, one for each shard and microbatch.
        microbatches: accumulates a step's gradient over this many parts.
        remat: what a block keeps for the backward pass, in distillation.
        fit_tokens: the most tokens on which each new layer is fitted to the teacher's.
        fit_rate: the peak rate for that.
        distill_tokens: the most tokens on which the whole model then follows the teacher's logits.
        distill_rate: the peak rate for that.
        teacher_weight: the share of that loss that is the divergence from the teacher. The rest
            is the cross-entropy of the text.
        lora_rank: the rank of the adapters. With 0, the fit trains the new layers in full.
        train: patterns of weights that distillation trains in full, such as `blocks.*.mixer`.
        checkpoint_every: steps between checkpoints.
        seed: fixes the order of the data, the adapters and the probes.
        special_tokens: what a run's `data.special_tokens` is.
        strict_data: what a run's `data.strict` is.
        mesh: the devices, with the keys of a run's `mesh`.
        report: what is measured at the end.
    """

    full_layers: int
    keep: tuple[int, ...] = ()
    layer: str = "window"
    mixer: dict[str, Any] = dataclasses.field(default_factory=dict)
    window: int = 256
    sinks: int = 4
    feature_dim: int = 16
    subtract_mean: bool = True
    length: int = 1024
    batch_size: int | None = None
    microbatches: int = setting(1, Affects.NOTHING)
    remat: Remat = setting("none", Affects.NOTHING)
    fit_tokens: int = 24_576
    fit_rate: float = 1e-3
    distill_tokens: int = 49_152
    distill_rate: float = 5e-4
    teacher_weight: float = 0.5
    lora_rank: int = 8
    train: tuple[str, ...] = ()
    checkpoint_every: int = setting(16, Affects.NOTHING)
    seed: int = 0
    special_tokens: Markers = setting("auto", Affects.INPUTS)
    strict_data: bool = setting(True, Affects.NOTHING)
    mesh: MeshConfig = setting(MeshConfig(), Affects.NOTHING)
    report: ReportConfig = setting(ReportConfig(), Affects.NOTHING)

    def __post_init__(self) -> None:
        checks.at_least(0, self, "full_layers", "fit_tokens", "distill_tokens", "lora_rank")
        checks.at_least(0, self, "fit_rate", "distill_rate", "sinks")
        checks.at_least(
            1, self, "window", "feature_dim", "batch_size", "microbatches", "checkpoint_every"
        )
        checks.fraction(self, "teacher_weight")
        checks.seed(self)
        if self.length < 2 * self.window:
            raise UserError(
                f"in {self.length} tokens too little leaves a window of {self.window}; "
                "make length at least twice the window"
            )
        if self.keep and not len(self.keep) == len(set(self.keep)) == self.full_layers:
            raise UserError(
                f"keep must list {self.full_layers} different layers, as full_layers says"
            )
        if "kind" in self.mixer:
            raise UserError(f"name the mixer with layer={self.mixer['kind']}")
        if self.distill_tokens and not (self.lora_rank or self.train):
            raise UserError("with lora_rank=0, name the weights to train, as train=blocks.*.mixer")

    def with_batch(self, begun_with: int | None = None) -> "Recipe":
        """With `batch_size` set, so that another mesh can go on with the same batches."""
        rows = batch_shards(make_mesh(self.mesh)) * self.microbatches
        return dataclasses.replace(self, batch_size=self.batch_size or begun_with or rows)

    @property
    def new_window(self) -> dict[str, Any]:
        """For `replace_mixers`. It takes all other settings from the layer that it replaces."""
        return {"kind": "window", "window": self.window, "sinks": self.sinks, "dropout": 0.0}

    @property
    def new_layer(self) -> dict[str, Any]:
        taylor = {"feature_dim": self.feature_dim, "subtract_mean": self.subtract_mean}
        joined = self.new_window | taylor
        known = {"window": self.new_window, "joined": joined}.get(self.layer, {})
        return known | self.mixer | {"kind": self.layer}

    def candidates(self, teacher: ModelConfig) -> list[int]:
        """The teacher's layers of full attention, if this recipe can be applied to it."""
        names = teacher.layer_names
        full = [i for i, name in enumerate(names) if type(teacher.mixers[name]) is AttentionConfig]
        if not full:
            raise UserError(
                f"the model has no full attention to replace, only {', '.join(teacher.mixers)}"
            )
        blocks = {kinds.class_for(part).kind for part in teacher.parts_around_mixers()}
        if teacher.has_own_parts or "canon" in blocks:
            raise UserError(
                "layers are fitted one at a time, which needs `pre_norm` or `post_norm` blocks of "
                "our parts; use `replace_mixers` and the recipe `distill`"
            )
        if self.full_layers > len(full):
            raise UserError(
                f"the model has {len(full)} full layers; give full_layers from 0 to that"
            )
        if stray := set(self.keep) - set(full):
            raise UserError(f"keep has layer {min(stray)}, but the full layers are {full}")
        longest = max(self.length, self.report.length)
        if longest > (teacher.learned_positions or longest):
            raise UserError(
                f"the model has {teacher.learned_positions} positions; lower both lengths"
            )
        return full
