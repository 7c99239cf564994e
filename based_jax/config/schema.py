"""Everything that defines a run."""

import dataclasses
import math
from numbers import Integral
from typing import Any, Literal

from based_jax.model.config import ModelConfig
from based_jax.model.language_model import Remat
from based_jax.model.lora import LoraConfig
from based_jax.nn import checks
from based_jax.nn.settings import Affects, setting
from based_jax.system.mesh import MeshConfig
from based_jax.tasks.base import Task
from pallas_kernels.errors import UserError

Format = Literal[
    "auto", "text", "jsonl", "csv", "tsv", "parquet", "fasta", "uint16", "uint32", "uint64"
]
Markers = Literal["auto", "text", "tokens"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig:
    """The text to learn from.

    Attributes:
        train: what `--data` sets. If empty, the source of Python's standard library.
        weights: each `--data` source's share of the sequences. If empty, they are joined.
        eval: what `--eval_data` sets. Without `train` too, held-out files of that library.
        test: data that chooses nothing. Sweeps score it, and so does `based eval` of a classifier.
        tokenizer: `bytes`, `dna`, `gpt2`, a tokenizer.json, or a checkpoint's folder or hub id.
        text_field: the key or column that holds the text or the messages, in JSONL, CSV and
            Parquet. A record with no `text` is read from its `messages`.
        classes: the labels to tell apart, which makes the run a classifier's.
        label_field: the key or column that holds those.
        length: the number of tokens in a training sequence.
        isolate_documents: keeps documents packed into one sequence from seeing each other.
        seed: fixes the order of the sequences, or a task's examples.
        format: what `--format` sets: the format of the text, or the type of bare token ids.
            With `auto`, each file's name gives it.
        prompt_field: the key or column that holds a prompt, which is read and never scored. The
            loss is then on the completions alone, which `completion` or `text_field` holds.
        special_tokens: how text that spells a special token is read: as `text`, or as `tokens`.
            `auto` reads it as text, and refuses data in which most records spell one.
        start_token: opens each document with the start token, if the tokenizer has one to add.
        strict: keeps held-out files and splits out of training, and refuses data that would
            probably be misread, such as a file that is named twice. Without it, every file that
            is named is read, and those refusals are warnings.
        required: refuses to start without `--data`, as the large presets do.
    """

    train: tuple[str, ...] = setting((), Affects.INPUTS)
    weights: tuple[float, ...] = ()
    eval: tuple[str, ...] = setting((), Affects.INPUTS)
    test: tuple[str, ...] = setting((), Affects.INPUTS)
    tokenizer: str = setting("bytes", Affects.INPUTS)
    text_field: str = "text"
    classes: tuple[str | int, ...] = ()
    label_field: str = "label"
    length: int = 2048
    isolate_documents: bool = False
    seed: int = 42
    format: Format = setting("auto", Affects.INPUTS)
    prompt_field: str | None = None
    special_tokens: Markers = setting("auto", Affects.INPUTS)
    start_token: bool = True
    strict: bool = setting(True, Affects.NOTHING)
    required: bool = setting(False, Affects.NOTHING)

    def __post_init__(self) -> None:
        checks.at_least(1, self, "length")
        checks.literals(self)
        if len(self.classes) == 1 or len(set(map(str, self.classes))) < len(self.classes):
            raise UserError(f"classes must be two or more, all different; not {self.classes}")
        if not all(0 < weight < math.inf for weight in self.weights):
            raise UserError(f"weights must be positive, not {list(self.weights)}")
        if self.prompt_field is not None and (self.classes or self.weights):
            raise UserError("prompt_field goes with neither classes nor weights; drop one")
        checks.seed(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExamplesConfig:
    """Which variations of a task to use. Each changes some of its keys, as in `{pairs: 8}`.

    Attributes:
        train: an epoch's variations, in order. Each has `count` examples, or else one batch.
        test: those to validate and test on, with separate draws; the same as `train` if empty.
        test_count: the examples of each of those that gives no `count`.
        fresh: draws new training examples for every epoch.
    """

    train: tuple[dict[str, Any], ...] = ({},)
    test: tuple[dict[str, Any], ...] = setting((), Affects.SCORES)
    test_count: int = setting(1000, Affects.SCORES)
    fresh: bool = True

    def __post_init__(self) -> None:
        checks.at_least(1, self, "test_count")
        if not self.train:
            raise UserError("train must list a variation; [{}] is the task as it stands")


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """The update rule and its rate. The defaults are the paper's: AdamW, and a half cosine.

    Attributes:
        learning_rate: the peak rate.
        warmup_steps: the length of the warm-up; 1% of `train.steps` if unset.
        initial_rate: the rate at the first step.
        final_fraction: the last rate, as a share of the peak.
        hold_steps: changes the rate only once in this many steps, such as an epoch's.
        beta1: the decay of Adam's first moment.
        beta2: the decay of Adam's second moment.
        epsilon: added to the root of the second moment.
        weight_decay: applied to all but the embedding and biases.
        decay_all: applies it to those too.
        clip_norm: the largest global norm of the gradient; unset for no clipping.
        kind: `adamw`; or `muon`, which takes the projections' matrices and leaves the rest to
            AdamW. Its updates are scaled to AdamW's usual size, so that one rate serves both.
        momentum: the decay of Muon's momentum.
        schedule: after the warm-up, `cosine`; or `wsd`, which holds the peak and then falls in a
            line.
        decay_steps: the length of that fall; a fifth of `train.steps` if unset.
    """

    learning_rate: float = 8e-4
    warmup_steps: int | None = None
    initial_rate: float = 1e-6
    final_fraction: float = 0.1
    hold_steps: int = 1
    beta1: float = 0.9
    beta2: float = 0.95
    epsilon: float = 1e-8
    weight_decay: float = 0.1
    decay_all: bool = False
    clip_norm: float | None = 1.0
    kind: Literal["adamw", "muon"] = "adamw"
    momentum: float = 0.95
    schedule: Literal["cosine", "wsd"] = "cosine"
    decay_steps: int | None = None

    def __post_init__(self) -> None:
        checks.at_least(0, self, "learning_rate", "warmup_steps", "initial_rate", "weight_decay")
        checks.at_least(1e-30, self, "epsilon", "clip_norm")
        checks.at_least(1, self, "hold_steps")
        checks.fraction(self, "final_fraction")
        checks.below_one(self, "beta1", "beta2", "momentum")
        checks.at_least(0, self, "decay_steps")
        checks.literals(self)
        if self.decay_steps is not None and self.schedule != "wsd":
            raise UserError("decay_steps does nothing to a cosine; set schedule=wsd, or drop it")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The training loop.

    Attributes:
        steps: the number of updates. Raise it to continue a finished run.
        batch_size: sequences in one update, over all devices.
        microbatches: accumulates the gradient over this many parts of the batch.
        remat: what a block keeps for the backward pass: `none` recomputes nothing, `matmuls`
            keeps the projections' outputs, and `full` only the block's input.
        seed: fixes the initial weights.
        init_from: starts from the weights of whatever `load` takes, with a fresh optimiser.
            A larger `model.vocab_size` adds rows to them.
        init_step: which checkpoint, if that is a run; its newest when this one begins if unset.
        strict_init: refuses first weights that were trained with other settings or another
            tokenizer, and `lora` on random weights.
        log_every: steps between rows of metrics.
        eval_every: steps between evaluations; if unset, only at the end.
        eval_tokens: evaluates on at most this many tokens of each held-out source; all if unset.
        stop_accuracy: ends a task's run once its validation accuracy is above this.
        checkpoint_every: steps between checkpoints. The last step is always saved.
        keep_checkpoints: how many of the newest to keep.
        max_failures: stops after this many non-finite steps in a row, which are skipped.
        peak_teraflops: one device's peak, for utilisation, if we lack its data sheet.
        freeze: patterns of the weights that do not change, such as `embedding` or `blocks.*.mlp`.
        unfreeze: patterns of the weights that are trained despite `freeze` or `lora`.
        branch_from: a run to go on from under this config, at its step and place in the data.
        branch_step: which of its checkpoints; its newest when this run begins if unset.
        branch_optimizer: takes over that run's optimiser state too.
        require_causal: refuses a part of yours that sees later tokens. Without it, the results
            of such a model carry a warning.
        wandb_project: also logs the metrics to this project of Weights & Biases.
        stop_gain: a run has levelled off once the second half of its steps gained less than this,
            in validation accuracy, or else in nats of loss. Its rate then falls over a quarter as
            many steps again, and it ends. `steps` is the cap.
        diagnostics_every: steps between rows with each layer's sizes, and with what it sows.
        update_variables: keeps what layers write to variables that are not parameters, and puts
            Flax's own layers in their training mode.
        min_steps: no run is taken to have levelled off before this step.
    """

    steps: int = setting(20_000, Affects.SCORES)
    batch_size: int = 256
    microbatches: int = setting(1, Affects.NOTHING)
    remat: Remat = setting("none", Affects.NOTHING)
    seed: int = 1111
    init_from: str | None = setting(None, Affects.INPUTS)
    init_step: int | None = setting(None, Affects.INPUTS)
    strict_init: bool = setting(True, Affects.NOTHING)
    log_every: int = setting(10, Affects.NOTHING)
    eval_every: int | None = setting(None, Affects.NOTHING)
    eval_tokens: int | None = setting(None, Affects.SCORES)
    stop_accuracy: float | None = setting(None, Affects.SCORES)
    checkpoint_every: int = setting(1000, Affects.NOTHING)
    keep_checkpoints: int = setting(3, Affects.NOTHING)
    max_failures: int = setting(10, Affects.SCORES)
    peak_teraflops: float | None = setting(None, Affects.NOTHING)
    freeze: tuple[str, ...] = ()
    unfreeze: tuple[str, ...] = ()
    branch_from: str | None = setting(None, Affects.INPUTS)
    branch_step: int | None = setting(None, Affects.INPUTS)
    branch_optimizer: bool = True
    require_causal: bool = setting(True, Affects.NOTHING)
    wandb_project: str | None = setting(None, Affects.NOTHING)
    stop_gain: float | None = None
    min_steps: int = 0
    diagnostics_every: int | None = setting(None, Affects.NOTHING)
    update_variables: bool = True

    def __post_init__(self) -> None:
        checks.at_least(1, self, "steps", "batch_size", "microbatches", "max_failures")
        checks.at_least(0, self, "stop_accuracy", "min_steps")
        checks.at_least(1e-30, self, "stop_gain")
        checks.at_least(1, self, "log_every", "eval_every", "eval_tokens", "diagnostics_every")
        checks.at_least(1, self, "checkpoint_every", "keep_checkpoints", "init_step", "branch_step")
        if self.init_from is None and self.init_step:
            raise UserError("init_step needs init_from; add it")
        if self.branch_from is None and (self.branch_step or not self.branch_optimizer):
            raise UserError("branch_step and branch_optimizer need branch_from; add it")
        checks.at_least(0, self, "peak_teraflops")
        checks.seed(self)
        if self.batch_size % self.microbatches:
            raise UserError(
                f"microbatches ({self.microbatches}) must divide batch_size ({self.batch_size})"
            )

    @property
    def may_end_early(self) -> bool:
        """Whether validation scores can end the run before `steps`."""
        return self.stop_accuracy is not None or self.stop_gain is not None


@dataclasses.dataclass(frozen=True, kw_only=True)
class DistillConfig:
    """Learning from a teacher's predictions.

    Attributes:
        teacher: whatever `load` takes. It must use the run's tokenizer.
        step: which checkpoint, if the teacher is a run; its newest when this one begins if unset.
        weight: the share of the loss that is the divergence from the teacher. The rest is the
            cross-entropy of the data's own labels.
        temperature: divides both models' logits. The divergence is multiplied by its square.
    """

    teacher: str = dataclasses.field(metadata={"affects": Affects.INPUTS})
    step: int | None = setting(None, Affects.INPUTS)
    weight: float = 1.0
    temperature: float = 1.0

    def __post_init__(self) -> None:
        checks.fraction(self, "weight")
        checks.at_least(1, self, "step")
        checks.at_least(1e-3, self, "temperature")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """A whole run.

    Attributes:
        model: the architecture.
        data: the text.
        optimizer: the update rule.
        train: the loop.
        mesh: the devices.
        task: a synthetic task to learn in place of text, named by its `kind`, or `module:Class`.
        examples: that task's training and test sets.
        lora: trains low-rank adapters in place of the weights.
        distill: learns from a teacher.
    """

    model: ModelConfig
    data: DataConfig = DataConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    mesh: MeshConfig = setting(MeshConfig(), Affects.NOTHING)
    task: Task | None = None
    examples: ExamplesConfig = ExamplesConfig()
    lora: LoraConfig | None = None
    distill: DistillConfig | None = None

    def __post_init__(self) -> None:
        sizes = [getattr(self.task, key, None) for key in ("length", "vocab_size")]
        if self.task is not None and not all(isinstance(size, Integral) for size in sizes):
            raise UserError("a task needs a whole `length` and `vocab_size`; add them to its class")
        if self.task is not None and (self.data.train or self.data.eval or self.data.test):
            raise UserError("a task draws its own examples; drop the data, or set task=null")
        if self.task is None and (self.examples != ExamplesConfig() or self.train.stop_accuracy):
            raise UserError("examples and train.stop_accuracy need a task; add one, or drop them")
        if self.task is not None and self.data.prompt_field is not None:
            raise UserError("a task has no prompts; drop data.prompt_field, or set task=null")
        if self.train.unfreeze and not (self.train.freeze or self.lora):
            raise UserError("train.unfreeze makes exceptions to train.freeze or lora; add one")

    @property
    def length(self) -> int:
        """The tokens in a sequence of the text, or of the task as it stands."""
        return self.data.length if self.task is None else self.task.length
