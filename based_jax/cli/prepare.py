"""`based prepare`."""

from typing import Any

from absl import flags

from based_jax.programs import options
from pallas_kernels.errors import UserError


def define_flags(values: flags.FlagValues) -> None:
    text = "A file, folder or glob of text, JSONL, CSV, Parquet or FASTA; plain, gzip or zstd."
    flags.DEFINE_multi_string("input", None, text, values, required=True)
    text = "The store's folder. The same command resumes it."
    flags.DEFINE_string("output", None, text, values, required=True)
    flags.DEFINE_string("tokenizer", "bytes", "`bytes`, `gpt2`, `dna` or a tokenizer.json.", values)
    flags.DEFINE_string("text_field", "text", "The key or column that holds the text.", values)
    options.define_format(values, ids=False)
    flags.DEFINE_string("bed", None, "Keeps only these intervals of one FASTA file.", values)
    flags.DEFINE_string("split", None, "Of those, the ones with this fourth column.", values)
    text = "Starts a new shard after this many tokens; 2^27 if unset."
    flags.DEFINE_integer("shard_tokens", None, text, 1, flag_values=values)


def run(values: flags.FlagValues) -> dict[str, Any]:
    from based_jax.data import corpus, fasta, listing, prepare, sources, tokenizers
    from based_jax.system import storage

    output = storage.resolve(values.output)
    named: Any = values.format or "auto"
    # The store may lie inside the folder that it is made from.
    files = listing.expand(values.input, named, output)
    if path := next(filter(sources.is_tokenised, files), None):
        raise UserError(f"{path} is already tokens; give it to `based train --data` as it is")
    if (values.bed and len(files) != 1) or (values.split and not values.bed):
        raise UserError("--bed needs exactly one FASTA file as --input, and --split needs --bed")
    regions = fasta.Regions(storage.resolve(values.bed), values.split) if values.bed else None
    corpus.warn_of_unused_field(files, values.text_field, named)
    counts = prepare.prepare(
        files,
        output,
        tokenizers.open_tokenizer(values.tokenizer),
        text_field=values.text_field,
        format=named,
        regions=regions,
        shard_tokens=values.shard_tokens or prepare.SHARD_TOKENS,
    )
    if regions and values.split:
        counts["intervals_of_other_splits"] = regions.left_out
    return {**counts, "output": str(output)}
