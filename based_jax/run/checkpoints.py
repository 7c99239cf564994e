"""Orbax checkpoints, checked against sums of their bits when they are read."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath

from based_jax import hosts, storage
from pallas_kernels.errors import UserError

Arrays = dict[str, dict[str, Any]]
"""Named items, each a flat dict of arrays, so that the weights can be read alone."""


class Diverged(UserError):
    """Training met numbers that are not finite, and cannot go on."""

    def __init__(self, step: int, message: str) -> None:
        super().__init__(message)
        self.step = step


class Restored(NamedTuple):
    step: int
    arrays: Arrays
    notes: dict[str, Any]


class Saver:
    """Saves in the background, and drops the oldest only once a newer one is complete."""

    def __init__(self, folder: epath.Path, keep: int) -> None:
        self._folder = folder
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(folder, options=options)

    def save(self, step: int, arrays: Arrays, notes: dict[str, Any]) -> None:
        sums, finite = jax.device_get(_inspect(arrays))
        if not finite:
            raise Diverged(
                step,
                f"the weights or moments are not finite at step {step}, and were not saved; "
                "start a run with a lower optimizer.learning_rate",
            )
        notes = {**notes, "checksums": jax.tree.map(int, sums)}
        items = {name: ocp.args.StandardSave(item) for name, item in arrays.items()}
        args = ocp.args.Composite(notes=ocp.args.JsonSave(notes), **items)
        with self._explained(), jax.set_mesh(None):
            self._manager.save(step, args=args, force=True)

    def check(self) -> None:
        """Raises if a save in the background has failed."""
        with self._explained():
            self._manager.check_for_errors()

    def close(self) -> None:
        with self._explained():
            self._manager.close()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise UserError(
                f"cannot save to {self._folder} ({_brief(error)}); earlier checkpoints are intact, "
                "so make room and run the command again"
            ) from None


def saved_steps(folder: epath.Path) -> list[int]:
    """The steps whose saves were completed, oldest first."""
    paths = folder.iterdir() if folder.exists() else []
    steps = [int(path.name) for path in paths if path.name.isdecimal()]
    if storage.is_remote(folder):  # There Orbax cannot rename, so it marks the end with a file.
        steps = [step for step in steps if (folder / str(step) / "commit_success.txt").exists()]
    return sorted(steps)


def restore_newest(folder: epath.Path, abstract: Arrays) -> Restored | None:
    """The newest sound checkpoint, laid out as `abstract`. Only reads, so a run may be live."""
    steps = saved_steps(folder)
    for step in reversed(steps):
        restored, cause = None, "on another host"
        try:
            restored = _read(folder, step, abstract)
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            cause = _brief(error)
        if not hosts.on_any(restored is None) and restored:
            sums = jax.tree.map(int, jax.device_get(_inspect(restored.arrays)[0]))
            if all(sums[name] == restored.notes["checksums"].get(name) for name in sums):
                if step != steps[-1]:
                    print(f"WARNING: falling back to checkpoint {step}.", file=sys.stderr)
                return restored
            cause = "its arrays do not match their checksums"
        print(f"WARNING: checkpoint {step} is damaged: {cause}", file=sys.stderr)
    if steps:
        raise UserError(f"every checkpoint in {folder} is damaged; restore one from a copy")
    return None


def set_aside(folder: epath.Path, after: int) -> None:
    """Moves the damaged checkpoints that follow step `after` out of the way, deleting nothing."""
    for step in (step for step in saved_steps(folder) if step > after):
        (folder.parent / "damaged").mkdir(exist_ok=True)
        (folder / str(step)).rename(folder.parent / "damaged" / f"{step}-{time.time_ns()}")


def _read(folder: epath.Path, step: int, abstract: Arrays) -> Restored:
    """Each host reads its own shards and waits for no other, so that one's failure hangs none."""
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(me, {me}, f"restore-{me}")
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    path = folder / str(step)
    notes = storage.read_json(path / "notes" / "metadata")
    if not isinstance(notes.get("checksums"), dict):
        raise ValueError("it has no checksums")
    arrays = {
        name: handler.restore(path / name, args=ocp.args.StandardRestore(item))
        for name, item in abstract.items()
    }
    return Restored(step, arrays, notes)


def _brief(error: Exception) -> str:
    text = " ".join(str(error).split())
    return "no space left on device" if "No space left" in text else text[:160]


@jax.jit
def _inspect(arrays: Arrays) -> tuple[Arrays, jax.Array]:
    """Each array's bits summed modulo 2^32, the same on any mesh, and whether all are finite."""
    sums = jax.tree.map(lambda x: jax.lax.bitcast_convert_type(x, jnp.uint32).sum(), arrays)
    return sums, jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(arrays)]).all()
