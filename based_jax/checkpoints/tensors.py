"""Stored tensors, each read only when it is wanted, so that a model is never in memory twice."""

import functools
import os
import shutil
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  Teaches NumPy, and so safetensors, about bfloat16.
import numpy as np
import safetensors
from etils import epath

from based_jax.system import storage
from pallas_kernels.errors import UserError

_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    type: str
    read: Callable[[], np.ndarray]

    @property
    def is_plain_float(self) -> bool:
        return self.type in _FLOATS.values()


class Safetensors:
    """One file. It is opened anew for each tensor, since mapped pages count as memory in use."""

    def __init__(self, path: epath.Path) -> None:
        self._path, self._local = path, os.fspath(path)
        if storage.is_remote(path):  # The library reads only local files.
            self._copy = tempfile.NamedTemporaryFile()  # noqa: SIM115
            with path.open("rb") as remote:
                shutil.copyfileobj(remote, self._copy, 1 << 26)  # type: ignore[misc]
            self._copy.flush()
            self._local = self._copy.name

    def metadata(self) -> dict[str, str]:
        return self._use(lambda file: file.metadata()) or {}

    def tensors(self) -> dict[str, Tensor]:
        def describe(file: Any, name: str) -> Tensor:
            header, read = file.get_slice(name), functools.partial(self._read, name)
            kind = header.get_dtype()
            return Tensor(tuple(header.get_shape()), _FLOATS.get(kind, kind), read)

        return self._use(lambda file: {name: describe(file, name) for name in file.keys()})  # noqa: SIM118

    def _read(self, name: str) -> np.ndarray:
        return self._use(lambda file: file.get_tensor(name))

    def _use(self, action: Callable[[Any], Any]) -> Any:
        try:
            with safetensors.safe_open(self._local, "np") as file:
                return action(file)
        except (safetensors.SafetensorError, TypeError, KeyError, AttributeError) as error:
            raise UserError(
                f"{self._path} is not whole safetensors ({error}); fetch it again"
            ) from None
