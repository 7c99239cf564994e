"""Reading another project's config.json."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from based_jax.system import terminal
from pallas_kernels.errors import UserError

REQUIRED = object()
# Keys in which tools note who wrote the file, and keys that name tokens.
_STAMP = re.compile(r"^_(?!target_)|(^|[_.])(version|commit|revision|token_ids?)$")
# A key with one of these words in it would change the mathematics in some model of the family.
_MATHEMATICAL = re.compile(
    r"(^|_)(act|activation|alibi|attention|attn|auto_map|bias|bits|causal|clamp|clip|compression"
    r"|dim|emb\w*|experts?|factor|heads?|hidden|layers?|logits?|mlp|moe|multiplier|mup|\w*norm|nope"
    r"|parallel|position\w*|qkv?|quant\w*|residual|rope|rotary|scal[aei]\w*|softcap\w*|sparsity"
    r"|window)(_|$)"
)


class Settings:
    """A foreign config, read so that nothing we do not implement slips by."""

    def __init__(self, fields: Any, source: str, prefix: str = "", quiet: bool = False) -> None:
        if not isinstance(fields, Mapping):
            raise UserError(f"{source}: {prefix.rstrip('.')} in config.json must be an object")
        self._fields, self._source, self._prefix = fields, source, prefix
        self._read: set[str] = set()
        self._quiet = quiet

    def get(self, key: str, kind: Any, default: Any = REQUIRED) -> Any:
        self._read.add(key)
        value = self._fields.get(key)
        if value is None and default is REQUIRED:
            raise UserError(f"{self._source}: config.json lacks {self._prefix}{key}; add it")
        if value is not None and not isinstance(value, kind):
            raise self.refuse(key, value)
        return default if value is None else value

    def size(self, key: str, default: Any = REQUIRED) -> int:
        value = self.get(key, int, default)
        if value is not None and value < 1:
            raise self.refuse(key, value)
        return value

    def number(self, key: str, default: Any = REQUIRED) -> float:
        value = self.get(key, int | float, default)
        if not 0 <= value < 1e300:
            raise self.refuse(key, value)
        return float(value)

    def numbers(self, key: str, count: int) -> tuple[float, ...]:
        """A list of multipliers, which are 1 if it is absent."""
        values = self.get(key, list, [1.0] * count)
        if len(values) != count or not all(
            type(x) in (int, float) and 0 <= x < 1e300 for x in values
        ):
            raise self.refuse(key, values)
        return tuple(map(float, values))

    def switch(self, key: str, default: bool) -> bool:
        return self.get(key, bool, default)

    def is_null(self, key: str) -> bool:
        return self._fields.get(key, REQUIRED) is None

    def padded_vocabulary(self, default: Any = REQUIRED, default_multiple: int = 1) -> int:
        multiple = self.size("pad_vocab_size_multiple", default_multiple)
        return -(-self.size("vocab_size", default) // multiple) * multiple

    def section(self, key: str) -> "Settings":
        return Settings(
            self.get(key, object, {}), self._source, f"{self._prefix}{key}.", self._quiet
        )

    def require(self, key: str, *allowed: Any, default: Any = REQUIRED) -> None:
        """Refuses any other value. An absent key means `default`, or else the first allowed."""
        value = self.get(key, object, allowed[0] if default is REQUIRED else default)
        if value not in allowed:
            raise self.refuse(key, value)

    def refuse_unread(self, *inert: str) -> None:
        """Refuses the keys that nothing has read, apart from those known to change nothing."""
        for key in self._unread(inert):
            raise self.refuse(key, self._fields[key])

    def refuse_mathematical(self, *inert: str) -> None:
        """For a config to which any tool may add: other unread keys get only a warning."""
        switched_on = [key for key in self._unread(inert) if not _is_off(self._fields[key])]
        for key in filter(_MATHEMATICAL.search, switched_on):
            raise self.refuse(key, self._fields[key])
        if switched_on and not self._quiet:
            terminal.warn(f"{self._source}: ignoring {', '.join(switched_on)} in config.json.")

    def _unread(self, inert: tuple[str, ...]) -> list[str]:
        unread = (key for key in self._fields.keys() - self._read if not _STAMP.search(key))
        return sorted(key for key in unread if not any(fnmatchcase(key, p) for p in inert))

    def refuse(self, key: str, value: Any) -> UserError:
        return UserError(
            f"{self._source}: the setting {self._prefix}{key}={value!r} is not implemented, "
            "so this checkpoint cannot be loaded"
        )


def _is_off(value: Any) -> bool:
    return value is None or value is False or value in ([], {})
