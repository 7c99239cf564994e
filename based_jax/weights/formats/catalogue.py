"""Which family a config.json is of, and which can express a model."""

from typing import Any, Literal

from based_jax.mixers.base import mixer_for
from based_jax.model.config import ModelConfig
from based_jax.model.equivalence import differences
from based_jax.tokenizers import Tokenizer
from based_jax.tokenizers.export import is_qwen2s_kind
from based_jax.weights.formats import (
    authors,
    authors_mamba,
    falcon,
    granite,
    lfm2,
    llama,
    mamba,
    nemotron,
    olmo,
    qwen,
)
from based_jax.weights.formats.family import Family
from based_jax.weights.formats.settings import Settings
from pallas_kernels.errors import UserError

Format = Literal["transformers", "authors"]

BY_MODEL_TYPE = {
    "llama": llama.LLAMA,
    "ministral": qwen.MINISTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_5": qwen.QWEN3_5,
    "qwen3_5_text": qwen.QWEN3_5,
    "mamba": mamba.MAMBA,
    "mamba2": mamba.MAMBA2,
    "granitemoehybrid": granite.GRANITE,
    "lfm2": lfm2.LFM2,
    "olmo_hybrid": olmo.OLMO_HYBRID,
    "falcon_h1": falcon.FALCON_H1,
    "nemotron_h": nemotron.NEMOTRON_H,
}
BY_FORMAT = {
    "transformers": [*dict.fromkeys(BY_MODEL_TYPE.values()), llama.WITH_ZERO_BIAS],
    "authors": [authors.BASED, authors_mamba.MAMBA],
}


def recognise(
    fields: dict[str, Any], source: str, quietly: bool = False
) -> tuple[Family, ModelConfig]:
    """Refuses, from config.json alone, whatever we do not implement."""
    settings = Settings(fields, source, quiet=quietly)
    kind = settings.get("model_type", str, None)
    if kind in ("gpt2", None) and fields.keys() & {"ssm_cfg", "rms_norm"}:
        family = authors_mamba.family_of(settings) if "ssm_cfg" in fields else authors.BASED
    elif (family := BY_MODEL_TYPE.get(kind)) is None:  # type: ignore[assignment]
        name = "GPT-2's own architecture" if kind == "gpt2" else f"model_type={kind!r}"
        name += ", a mixture of experts," * ("moe" in str(kind))
        raise UserError(
            f"{source}: {name} is not implemented; give one of {', '.join(BY_MODEL_TYPE)}, "
            "a model of the BASED authors', or one of ours"
        )
    return family, family.settings.read(settings)


def express(
    config: ModelConfig, format: Format, tokenizer: Tokenizer | None = None
) -> tuple[Family, dict[str, Any]]:
    """The first family whose config.json reads back as this model, and that config.json."""
    kinds = [mixer_for(config.mixers[name]).kind for name in config.layer_names]
    misses = []
    for family in BY_FORMAT[format]:
        foreign = [
            f"layer {i} is {k}" for i, k in enumerate(kinds) if k not in family.weights.mixers
        ]
        lost, is_refused = foreign, False
        if not foreign:
            fields = family.settings.write(written := family.as_written(config))
            try:
                lost = list(differences(written, recognise(fields, family.name)[1]))
            except UserError as error:
                lost = [str(error).partition(": ")[2].partition(" is not implemented")[0]]
                is_refused = True  # Which hides how much else would be lost.
            if not lost and family is qwen.QWEN2 and tokenizer and not is_qwen2s_kind(tokenizer):
                lost = ["its tokenizer is not of the kind that AutoTokenizer builds"]
            if not lost:
                return family, fields
        misses.append((len(foreign), is_refused, len(lost), lost[0], family.name))
    *_, first, name = min(misses, key=lambda miss: miss[:3])
    raise UserError(
        f"the {format} format cannot express this model: {first}, which even its nearest family, "
        f"{name}, does not allow here; export it in our own format"
    )
