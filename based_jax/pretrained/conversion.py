"""What every converter of another project's checkpoint needs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pallas_kernels.errors import UserError

_REQUIRED = object()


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
        if key := min(self._fields.keys() - self._read - set(inert), default=None):
            raise self.refuse(key, self._fields[key])

    def refuse(self, key: str, value: Any) -> UserError:
        return UserError(
            f"{self._source}: the setting {self._prefix}{key}={value!r} is not implemented, "
            "so this checkpoint cannot be loaded"
        )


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
