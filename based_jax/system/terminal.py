"""Text for a terminal, in which nothing from a file or its name may act as a control code."""

import functools
import re
import sys

# Controls other than tab and newline, marks that reorder text, and bytes that were not UTF-8.
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def warn(message: str) -> None:
    print(f"WARNING: {printable(message)}", file=sys.stderr)


@functools.cache
def warn_once(message: str) -> None:
    """For what a sweep would say again at every run."""
    warn(message)
