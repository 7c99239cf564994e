"""`save`: a model in memory, as an export."""

import os
from typing import Any, Literal

from based_jax.checkpoints.export import export
from based_jax.checkpoints.foreign_export import export_foreign
from based_jax.checkpoints.formats import catalogue
from based_jax.checkpoints.loading import Source, Stored, load_tokenizer, origin_of, stated_length
from based_jax.data import tokenizers
from based_jax.data.tokenizers import Tokenizer
from based_jax.model.language_model import LanguageModel
from based_jax.model.weights import Blueprint
from based_jax.system import terminal
from pallas_kernels.errors import UserError


def save(
    model: LanguageModel,
    folder: Source,
    *,
    tokenizer: Tokenizer | Source | None = None,
    format: Literal["ours", "transformers", "authors"] = "ours",
) -> None:
    """Writes a new folder that `load` and every command read. Every host must call it.

    Args:
        tokenizer: one from `load_tokenizer`, or whatever that takes. By default it is the model's
            own, if `train` or `load` gave the model.
        format: `transformers` or `authors` writes what that library, or the BASED authors' code,
            loads. A model that it cannot express is refused.
    """
    Blueprint.of(model)
    write(origin_of(model), folder, tokenizer, format)


def write(
    stored: Stored, folder: Source, tokenizer: Tokenizer | Source | None, format: Any
) -> None:
    if format == "ours":
        export(
            stored.model,
            tokenizer_for(stored, tokenizer),
            stored.data,
            folder,
            stated_length(stored),
        )
        return
    if format not in catalogue.BY_FORMAT:
        raise UserError(f"format must be ours, transformers or authors, not {format!r}")
    family, fields = catalogue.express(stored.model.config, format)
    try:
        chosen = tokenizer_for(stored, tokenizer)
    except UserError as error:
        if tokenizer is not None:
            raise
        terminal.warn(f"the export will have no tokenizer: {str(error).partition(';')[0]}.")
        chosen = None
    export_foreign(stored, chosen, folder, family, fields)


def tokenizer_for(stored: Stored, given: Tokenizer | Source | None) -> Tokenizer:
    """The one that is `given`, or else the model's own, or with a warning the default."""
    size = stored.model.config.vocab_size
    if given is not None:
        return load_tokenizer(given) if isinstance(given, str | os.PathLike) else given
    if stored.tokenizer is not None:
        try:
            return stored.tokenizer()
        except UserError as error:
            raise UserError(f"{error}; or give tokenizer=") from None
    as_bytes = size >= tokenizers.ByteTokenizer.vocab_size
    reading = "its ids are read as bytes" if as_bytes else "its text is its ids, as numerals"
    terminal.warn(
        f"the model has no tokenizer of its own, so {reading}; give tokenizer= for another."
    )
    return tokenizers.ByteTokenizer() if as_bytes else tokenizers.numerals(size)
