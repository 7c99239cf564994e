"""The files of a checkpoint, in a folder or on the hub."""

import functools
import itertools
import os
from collections.abc import Iterator
from typing import Any

from etils import epath

from based_jax.system import hub, storage
from based_jax.weights.tensors import Safetensors, Tensor
from based_jax.weights.torch_archive import archived_tensors
from pallas_kernels.errors import UserError


class CheckpointFiles:
    """Finds files by name, downloading only those asked for."""

    def __init__(self, source: str | os.PathLike) -> None:
        self.source = str(source)
        self.folder = storage.resolve(source)
        self.on_hub = (
            isinstance(source, str) and not self.folder.exists() and hub.is_hub_id(self.source)
        )
        self._download = functools.cache(functools.partial(hub.download, self.source))
        if not self.on_hub and not self.folder.is_dir():
            mend = "give a run's folder, a model's folder or a hub id"
            what = (
                "no checkpoint at"
                if self.folder.exists()
                else "no such folder, so no checkpoint at"
            )
            raise storage.missing(what, source, mend)

    def find(self, name: str) -> epath.Path | None:
        if self.on_hub:
            return self._download(name)
        return self.folder / name if (self.folder / name).exists() else None

    def find_optional(self, name: str) -> epath.Path | None:
        """`find`, for a tokenizer's files."""
        return hub.download_optional(self.source, name) if self.on_hub else self.find(name)

    def config(self) -> dict[str, Any]:
        path = self.find("config.json")
        if path is None:
            raise UserError(
                f"{self.source} has no run.json or config.json; is it a checkpoint? "
                "For a run, give its top folder"
            )
        return storage.read_json(path)

    def tensors(self) -> dict[str, Tensor]:
        readers = {
            "model.safetensors": lambda path: Safetensors(path).tensors(),
            "pytorch_model.bin": archived_tensors,
        }
        unreachable = None
        for (name, read), index in itertools.product(readers.items(), ("", ".index.json")):
            try:
                path = self.find(name + index)
            except hub.Unreachable as error:  # Another form may be cached.
                unreachable = unreachable or error
                continue
            if path:
                shards = self._shards(path) if index else [path]
                return {key: x for shard in shards for key, x in read(shard).items()}
        if unreachable:
            raise unreachable
        raise UserError(f"{self.source} has no model.safetensors or pytorch_model.bin; add one")

    def _shards(self, index: epath.Path) -> Iterator[epath.Path]:
        homes = storage.read_json(index).get("weight_map")
        if not isinstance(homes, dict):
            raise UserError(f"{index} has no weight_map; download it again")
        for name in sorted(set(map(str, homes.values()))):
            path = self.find(name) if name == os.path.basename(name) else None
            if path is None:
                raise UserError(f"{self.source} lacks its shard {name}; download it again")
            yield path
