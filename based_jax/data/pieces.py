"""Cuts a long document into pieces that tokenise as the whole would, so that memory stays flat."""

import itertools
import re
from collections.abc import Iterable, Iterator

from based_jax.data.text_files import MAX_RECORD_CHARACTERS
from based_jax.data.tokenizers import Tokenizer
from pallas_kernels.errors import UserError

PIECE_CHARACTERS = 1 << 16
# A cut is tried on this much text to either side, at this many places.
CONTEXT, TRIES = 128, 16


def pieces(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[tuple[str, bool]]:
    """Each piece, and whether it is the document's last."""
    text, searched = "", 0
    for block in blocks:
        text, start = text + block, 0
        while len(text) > searched + PIECE_CHARACTERS + 4 * CONTEXT:
            searched += PIECE_CHARACTERS
            if cut := _harmless_cut(text, searched, tokenizer):
                yield text[start : cut[0]], False
                start = searched = cut[1]
        text, searched = text[start:], searched - start
        if len(text) > MAX_RECORD_CHARACTERS:
            raise UserError(
                f"a document runs for {MAX_RECORD_CHARACTERS:,} characters with no place where "
                "this tokenizer can cut it; split it"
            )
    yield text, True


def _harmless_cut(text: str, near: int, tokenizer: Tokenizer) -> tuple[int, int] | None:
    """Where one piece may end, and the next begin."""
    gaps = re.compile(r"(?<=\S)\s(?=\S)").finditer(text, near, near + 2 * CONTEXT)
    places = itertools.chain((gap.start() for gap in gaps), range(near, near + TRIES))
    for end in itertools.islice(places, TRIES):
        left, right = text[max(0, end - CONTEXT) : end], text[end : end + CONTEXT]
        whole, first = tokenizer.encode(left + right), tokenizer.encode(left)
        # SentencePiece tokenizers put a space before every text, so theirs is left out.
        for skip in range(1 + right.startswith(" ")):
            if first + tokenizer.encode(right[skip:]) == whole:
                return end, end + skip
    return None
