"""The objective that follows a teacher's predictions."""

import dataclasses
import json
import zlib

import jax
from jax.sharding import Mesh

from based_jax.checkpoints import loading
from based_jax.checkpoints.checksums import checksums
from based_jax.config.schema import Config, DistillConfig
from based_jax.data import tokenizers
from based_jax.model.language_model import LanguageModel
from based_jax.model.loss import by_slices, sliced_logits
from based_jax.model.weights import Blueprint, Weights, weights_of
from based_jax.training.objectives import Figures, Microbatch
from pallas_kernels.errors import UserError


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Distillation:
    """w T² KL(teacher ‖ student) at temperature T, plus (1 - w) times the cross-entropy."""

    weights: Weights
    blueprint: Blueprint = dataclasses.field(metadata={"static": True})
    settings: DistillConfig = dataclasses.field(metadata={"static": True})

    @classmethod
    def abstract(cls, config: Config, mesh: Mesh) -> "Distillation":
        """With the teacher's shapes in place of its weights. It computes in the student's type."""
        assert config.distill is not None
        teacher = loading.model_config(config.distill.teacher)
        blueprint = Blueprint(dataclasses.replace(teacher, dtype=config.model.dtype))
        return cls(blueprint.abstract(mesh), blueprint, config.distill)

    def loaded(self, mesh: Mesh) -> "Distillation":
        teacher = loading.load(self.settings.teacher, mesh=mesh)
        return dataclasses.replace(self, weights=weights_of(teacher))

    def fingerprint(self) -> str:
        sums, _ = checksums({"weights": self.weights})
        return f"{zlib.crc32(json.dumps(sums, sort_keys=True).encode()):08x}"

    def check_reads(self, config: Config, tokenizer: tokenizers.Tokenizer) -> None:
        """Raises unless the teacher's ids mean what the run's do."""
        source, teacher = self.settings.teacher, self.blueprint.config
        text = config.task is None
        needed = tokenizer.vocab_size + len(config.data.classes) if text else config.task.vocab_size  # type: ignore[union-attr]
        if teacher.vocab_size < needed:
            raise UserError(
                f"the teacher {source} has {teacher.vocab_size} token ids, and the data {needed}; "
                "use the teacher's tokenizer as data.tokenizer"
            )
        theirs = loading.tokenizer_if_stored(source) if text else None
        if theirs and not tokenizers.alike(theirs, tokenizer):
            raise UserError(
                f"the teacher {source} has another tokenizer than the run; use the teacher's "
                "as data.tokenizer"
            )

    def __call__(self, model: LanguageModel, batch: Microbatch) -> tuple[jax.Array, Figures]:
        teacher = self.blueprint.build(self.weights)
        weight, heat = self.settings.weight, self.settings.temperature
        # Either may have padding rows past the tokenizer's ids. The student learns to shun its own.
        shared = min(model.config.vocab_size, teacher.config.vocab_size)

        def divergence(ours: jax.Array, theirs: jax.Array) -> jax.Array:
            student = jax.nn.log_softmax(sliced_logits(model, ours) / heat)[..., :shared]
            target = jax.nn.log_softmax(sliced_logits(teacher, theirs)[..., :shared] / heat)
            return (jax.numpy.exp(target) * (target - student)).sum(axis=-1)

        ours, theirs = batch.features(model), batch.features(teacher, dropout=False)
        size = model.config.vocab_size + teacher.config.vocab_size
        figures = {"divergence": batch.mean(by_slices(divergence, size, ours, theirs))}
        loss = weight * heat**2 * figures["divergence"]
        if weight < 1:
            figures["cross_entropy"] = batch.cross_entropy(model, ours)
            loss += (1 - weight) * figures["cross_entropy"]
        return loss, figures
