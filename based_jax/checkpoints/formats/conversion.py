"""What every converter of another project's checkpoint needs."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from based_jax.system import terminal
from pallas_kernels.errors import UserError

_REQUIRED = object()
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

    def __init__(self, fields: Any, source: str, prefix: str = "") -> None:
        if not isinstance(fields, Mapping):
            raise UserError(f"{source}: {prefix.rstrip('.')} in config.json must be an object")
        self._fields, self._source, self._prefix = fields, source, prefix
        self._read: set[str] = set()

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        self._read.add(key)
        value = self._fields.get(key)
        if value is None and default is _REQUIRED:
            raise UserError(f"{self._source}: config.json lacks {self._prefix}{key}; add it")
        if value is not None and not isinstance(value, kind):
            raise self.refuse(key, value)
        return default if value is None else value

    def size(self, key: str, default: Any = _REQUIRED) -> int:
        value = self.get(key, int, default)
        if value < 1:
            raise self.refuse(key, value)
        return value

    def padded_vocabulary(self, default: Any = _REQUIRED, default_multiple: int = 1) -> int:
        multiple = self.size("pad_vocab_size_multiple", default_multiple)
        return -(-self.size("vocab_size", default) // multiple) * multiple

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key, object, {}), self._source, f"{self._prefix}{key}.")

    def require(self, key: str, *allowed: Any, default: Any = _REQUIRED) -> None:
        """Refuses any other value. An absent key means `default`, or else the first allowed."""
        value = self.get(key, object, allowed[0] if default is _REQUIRED else default)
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
        if switched_on:
            terminal.warn(f"{self._source}: ignoring {', '.join(switched_on)} in config.json.")

    def _unread(self, inert: tuple[str, ...]) -> list[str]:
        unread = self._fields.keys() - self._read - set(inert)
        return sorted(key for key in unread if not _STAMP.search(key))

    def refuse(self, key: str, value: Any) -> UserError:
        return UserError(
            f"{self._source}: the setting {self._prefix}{key}={value!r} is not implemented, "
            "so this checkpoint cannot be loaded"
        )


def _is_off(value: Any) -> bool:
    return value is None or value is False or value in ([], {})


class Tensors:
    """Foreign weights, each to be taken exactly once."""

    def __init__(self, arrays: Mapping[str, np.ndarray], source: str) -> None:
        self._arrays, self._source = dict(arrays), source

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def peek(self, name: str, ndim: int) -> np.ndarray:
        if name not in self._arrays:
            raise UserError(f"{self._source} lacks the weight {name}; check its config.json")
        if self._arrays[name].ndim != ndim:
            raise UserError(f"{self._source}: {name} should have {ndim} axes; check the file")
        return self._arrays[name]

    def take(self, name: str, ndim: int = 1) -> np.ndarray:
        self.peek(name, ndim)
        return self._arrays.pop(name)

    def kernels(self, name: str, parts: int = 1) -> list[np.ndarray]:
        """A PyTorch matrix (out, in) as our (in, out), cut into the matrices that it fuses."""
        return np.array_split(self.take(name, 2).T, parts, axis=1)

    def taps(self, name: str) -> np.ndarray:
        """A depthwise convolution (channels, 1, taps) as our (taps, channels)."""
        array = self.take(name, 3)
        return array.reshape(len(array), -1).T

    def discard(self, name: str) -> None:
        """Drops, if it is there, a constant that the config also states."""
        self._arrays.pop(name, None)

    def tied(self, *names: str) -> np.ndarray:
        """A matrix stored under any of `names`."""
        copies = [self.take(name, 2) for name in names if name in self] or [self.take(names[0])]
        if not all(np.array_equal(copy, copies[0]) for copy in copies[1:]):
            raise UserError(f"{self._source}: {' and '.join(names)} should be tied, but differ")
        return copies[0]

    def refuse_leftovers(self) -> None:
        if self._arrays:
            raise UserError(
                f"{self._source} has the unknown weight {min(self._arrays)}; check its config.json"
            )
