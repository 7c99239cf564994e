"""Whatever `--data` names, as one long run of token ids."""

import functools
import itertools
from collections.abc import Sequence

from etils import epath

from based_jax.config.schema import Format
from based_jax.data import corpus, formats, listing, prepare, store, tokenizers
from based_jax.data.stdlib import stdlib_files
from based_jax.data.token_files import Joined, TokenSource
from based_jax.data.token_formats import open_megatron, open_nanogpt
from based_jax.system import runtime, terminal
from based_jax.system.locking import LOCK_FILE, sole_writer
from pallas_kernels.errors import UserError


def open_source(
    paths: Sequence[str],
    tokenizer: tokenizers.Tokenizer,
    *,
    text_field: str = "text",
    format: Format = "auto",
    held_out: bool = False,
) -> TokenSource:
    """Token stores, token files and raw text, end to end; or one side of the default corpus."""
    files = listing.expand(paths, format) if paths else stdlib_files(held_out=held_out)
    format = format if paths else "auto"
    named = set(files)
    files = [f for f in files if not (f.suffix == ".bin" and f.with_suffix(".idx") in named)]
    parts: list[TokenSource] = []
    for tokenised, group in itertools.groupby(files, lambda f: is_tokenised(f, format)):
        if tokenised:
            parts += [_open_tokenised(path, tokenizer, format) for path in group]
        else:
            parts.append(_through_cache(list(group), tokenizer, text_field, format))
    source = Joined(parts)
    if not len(source):
        name = ", ".join(paths) or "this Python's standard library"
        raise UserError(f"{name} holds no text; give data that does")
    return source


def is_tokenised(path: epath.Path, format: Format = "auto") -> bool:
    return formats.format_of(path, format) == "tokens" or path.is_dir()


def _open_tokenised(
    path: epath.Path, tokenizer: tokenizers.Tokenizer, format: Format
) -> TokenSource:
    if path.is_dir():
        return store.open_store(path, tokenizer)
    if path.with_suffix(".idx").exists():
        return open_megatron(path.with_suffix(".idx"))
    return open_nanogpt(path, tokenizer, formats.ID_TYPES.get(format))


def _through_cache(
    files: list[epath.Path], tokenizer: tokenizers.Tokenizer, text_field: str, format: Format
) -> TokenSource:
    """Raw text takes the same road as `based prepare`, so both give the same run."""
    corpus.warn_of_unused_field(files, text_field, format)
    # The format is named even where it changes no token, since it may lift a refusal.
    inputs = prepare.inputs_fingerprint(files, text_field, format)
    name = f"{inputs}-{tokenizers.fingerprint(tokenizer)}-{format}"
    folder = epath.Path(runtime.cache_folder(), "tokens", name)
    fill = functools.partial(
        prepare.prepare, files, folder, tokenizer, text_field=text_field, format=format, wait=True
    )
    try:
        fill()
    except store.Damaged:
        terminal.warn(f"the token cache {folder} is damaged, so it is made again.")
        with sole_writer(folder, wait=True):
            for path in folder.iterdir():
                if path.name != LOCK_FILE:
                    path.unlink()
        fill()
    return store.open_store(folder, tokenizer, hold=True)
