"""Whatever `--data` names, as one long run of token ids."""

import itertools
from collections.abc import Sequence

from etils import epath

from based_jax import runtime
from based_jax.data import corpus, prepare, store, tokenizers
from based_jax.data.stdlib import stdlib_files
from based_jax.data.token_files import Joined, TokenSource, open_megatron, open_nanogpt
from pallas_kernels.errors import UserError


def open_source(
    paths: Sequence[str],
    tokenizer: tokenizers.Tokenizer,
    *,
    text_field: str = "text",
    held_out: bool = False,
) -> TokenSource:
    """Token stores, token files and raw text, end to end; or one side of the default corpus."""
    files = corpus.expand(paths) if paths else stdlib_files(held_out=held_out)
    named = set(files)
    files = [f for f in files if not (f.suffix == ".bin" and f.with_suffix(".idx") in named)]
    parts: list[TokenSource] = []
    for tokenised, group in itertools.groupby(files, is_tokenised):
        if tokenised:
            parts += [_open_tokenised(path, tokenizer) for path in group]
        else:
            parts.append(_through_cache(list(group), tokenizer, text_field))
    source = Joined(parts)
    if not len(source):
        name = ", ".join(paths) or "this Python's standard library"
        raise UserError(f"{name} holds no text; give data that does")
    return source


def is_tokenised(path: epath.Path) -> bool:
    return path.suffix in (".bin", ".idx") or path.is_dir()


def _open_tokenised(path: epath.Path, tokenizer: tokenizers.Tokenizer) -> TokenSource:
    if path.is_dir():
        return store.open_store(path, tokenizer)
    if path.with_suffix(".idx").exists():
        return open_megatron(path.with_suffix(".idx"))
    return open_nanogpt(path, tokenizer.eos_id, tokenizer.vocab_size)


def _through_cache(
    files: list[epath.Path], tokenizer: tokenizers.Tokenizer, text_field: str
) -> TokenSource:
    """Raw text takes the same road as `based prepare`, so both give the same run."""
    name = f"{prepare.inputs_fingerprint(files, text_field)}-{tokenizers.fingerprint(tokenizer)}"
    folder = epath.Path(runtime.cache_folder(), "tokens", name)
    prepare.prepare(files, folder, tokenizer, text_field=text_field, wait=True)
    return store.open_store(folder, tokenizer)
