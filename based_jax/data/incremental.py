"""Text that arrives in pieces, and text that leaves in pieces, with no trace of the cuts."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from based_jax.data.partial_text import BROKEN, LOOK_BACK, text_after
from based_jax.data.tokenizers import Tokenizer

# The newest ids wait, since the next piece may join their text into other tokens.
HELD = 16


class OpenText(NamedTuple):
    """The end of a text that may go on: its last characters, and their ids.

    Of those ids the `settled` ones have been handed on, and the `held` ones have not.
    """

    tail: str = ""
    settled: tuple[int, ...] = ()
    held: tuple[int, ...] = ()

    @classmethod
    def after_ids(cls, tokenizer: Tokenizer) -> "OpenText":
        """Some tokenizers put a space before a text, which must not happen in the middle of one."""
        line = tokenizer.encode("\n")
        begins_alike = tokenizer.encode("\na")[len(line) :] == tokenizer.encode("a")
        return cls() if begins_alike else cls("\n", tuple(line))

    def add(self, tokenizer: Tokenizer, text: str) -> tuple[list[int], "OpenText"]:
        """The ids that no later text should change, and the new end."""
        tail = self.tail + text
        ids = tuple(tokenizer.encode(tail))
        if ids[: len(self.settled)] != self.settled:  # One word reached back past all held ids.
            more, end = OpenText().add(tokenizer, text)
            return [*self.held, *more], end
        count = max(len(self.settled), len(ids) - HELD)
        end = OpenText(tail, ids[:count], ids[count:])._shortened(tokenizer)
        return list(ids[len(self.settled) : count]), end

    def _shortened(self, tokenizer: Tokenizer) -> "OpenText":
        """With a short tail that ends in the same ids, so that a long text is not encoded again."""
        last, size = (self.settled + self.held)[-2 * HELD :], 256
        while 2 * size < len(self.tail):
            for tail in (self.tail[-size - shift :] for shift in range(4)):  # Digits go in threes.
                ids = tuple(tokenizer.encode(tail))
                if len(ids) > len(last) and ids[-len(last) :] == last:
                    return OpenText(tail, ids[: len(ids) - len(self.held)], self.held)
            size *= 2
        return self


def whole_characters(
    tokenizer: Tokenizer, before: Sequence[int], ids: Iterable[int]
) -> Iterator[str]:
    """The text that `ids` add after `before`, as soon as each character is complete."""
    shown, waiting = _from_a_character(tokenizer, list(before)), []
    for token in ids:
        waiting.append(token)
        text = text_after(tokenizer, shown, waiting)
        if text and not text.endswith(BROKEN):
            yield text
            shown = _from_a_character(tokenizer, (shown + waiting)[-max(LOOK_BACK, len(waiting)) :])
            waiting = []
    if text := text_after(tokenizer, shown, waiting):
        yield text


def _from_a_character(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """Some decoders spoil a whole run of byte tokens that begins inside a character."""
    whole = (ids[n:] for n in range(4) if not tokenizer.decode(ids[n:]).startswith(BROKEN))
    return next(whole, ids)
