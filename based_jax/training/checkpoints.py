"""Orbax checkpoints, checked against sums of their bits when they are read."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath

from pallas_kernels.errors import UserError

T = TypeVar("T")
Arrays = dict[str, dict[str, Any]]
"""Named items, each a flat dict of arrays, so that the weights can be read alone."""


class Checkpoints:
    """The checkpoints of one run. Saving is asynchronous; `close` waits for it."""

    def __init__(self, folder: epath.Path, keep: int | None = None) -> None:
        """Without `keep`, only reads, which is safe beside a live run."""
        self.folder = folder
        options = (
            ocp.CheckpointManagerOptions(create=False)
            if keep is None
            else ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        )
        self._manager = ocp.CheckpointManager(folder, options=options)

    def save(self, step: int, arrays: Arrays, notes: dict[str, Any]) -> None:
        sums, finite = jax.device_get(_inspect(arrays))
        if not finite:
            raise UserError(
                f"the weights or moments are not finite at step {step}, and were not saved; "
                "start a run with a lower optimizer.learning_rate"
            )
        notes = {**notes, "checksums": jax.tree.map(int, sums)}
        items = {name: ocp.args.StandardSave(item) for name, item in arrays.items()}
        args = ocp.args.Composite(notes=ocp.args.JsonSave(notes), **items)
        self._manager.save(step, args=args, force=True)

    def restore_newest(
        self, abstract: Arrays, on_damaged: Callable[[list[int]], None] | None = None
    ) -> tuple[int, Arrays, dict[str, Any]] | None:
        """The newest sound checkpoint, laid out as `abstract`, or None if none was ever saved."""
        damaged: list[int] = []
        for step in sorted(self._manager.all_steps(), reverse=True):
            try:
                arrays, notes = self._restore(step, abstract)
            except Exception as error:  # Orbax and TensorStore raise many kinds.
                cause = " ".join(str(error).split())[:160]
                print(f"WARNING: checkpoint {step} is damaged ({cause})", file=sys.stderr)
                damaged.append(step)
                continue
            if damaged:
                print(f"WARNING: falling back to checkpoint {step}", file=sys.stderr)
                if on_damaged:
                    on_damaged(damaged)
            return step, arrays, notes
        if damaged:
            raise UserError(
                f"every checkpoint in {self.folder} is damaged; restore one from a copy"
            )
        return None

    def close(self) -> None:
        self._manager.close()

    def _restore(self, step: int, abstract: Arrays) -> tuple[Arrays, dict[str, Any]]:
        items = {name: ocp.args.StandardRestore(item) for name, item in abstract.items()}
        args = ocp.args.Composite(notes=ocp.args.JsonRestore(), **items)
        restored = self._manager.restore(step, args=args)
        arrays, notes = {name: restored[name] for name in abstract}, restored["notes"]
        sums = jax.tree.map(int, jax.device_get(_inspect(arrays)[0]))
        if any(sums[name] != notes["checksums"][name] for name in arrays):
            raise ValueError("its arrays do not match their checksums")
        return arrays, notes


@jax.jit
def _inspect(arrays: Arrays) -> tuple[Arrays, jax.Array]:
    """Each array's bits summed modulo 2^32, the same on any mesh, and whether all are finite."""
    sums = jax.tree.map(lambda x: jax.lax.bitcast_convert_type(x, jnp.uint32).sum(), arrays)
    return sums, jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(arrays)]).all()
