"""Checks the form of a mixer's state, by tracing alone."""

from typing import Any

import jax
import jax.numpy as jnp

from based_jax.testing.cases import NO_ID, Case, Fault
from based_jax.testing.rig import ROWS, Rig, during
from based_jax.testing.subject import Subject


def check_state(rig: Rig) -> None:
    if rig.call.eval_shape(rig.arrays, rig.x, None, None)[1] is not None:
        raise Fault(f"{rig.plain(rig.length)} with no state given, it returned one; return None")
    for batch in 1, 3:
        with during(f"in init_state({batch}, {rig.length})"):
            state = rig.subject.state_shapes(batch, rig.length)
        for path, leaf in jax.tree.leaves_with_path(state):
            if leaf.shape[:1] != (batch,):
                raise Fault(
                    f"init_state({batch}) gives state{jax.tree_util.keystr(path)} the shape "
                    f"{leaf.shape}, which does not lead with the batch"
                )
    for length in 1, min(9, rig.length):
        for segment in NO_ID, 1:
            check_kept(rig.subject, rig.call, Case((segment,) * length, ()), rig.length)


def check_kept(subject: Subject, call: Any, case: Case, max_length: int) -> None:
    """Raises unless one call returns a state of the form that it was given."""
    shape = (ROWS, len(case.ids))
    x = jax.ShapeDtypeStruct((*shape, subject.width), jnp.float32)
    ids = None if case.ids[0] == NO_ID else jax.ShapeDtypeStruct(shape, jnp.int32)
    with during(f"in init_state({ROWS}, {max_length})"):
        before = subject.state_shapes(ROWS, max_length)
    try:
        after = call.eval_shape(subject.shapes, x, before, ids)[1]
    except Exception:
        return  # The contract that this call is for reports it, under its own name.
    got: Any = jax.tree.structure(after)
    if got != (want := jax.tree.structure(before)):
        raise Fault(f"{case}, the state comes back as {got}, but init_state gives {want}")
    pairs = zip(jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True)
    for (path, old), new in pairs:
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            raise Fault(
                f"{case}, state{jax.tree_util.keystr(path)} turns from "
                f"{old.dtype}{list(old.shape)} into {new.dtype}{list(new.shape)}"
            )
