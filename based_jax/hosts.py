"""Several processes that act as one run."""

import ipaddress
import signal
import threading
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import multihost_utils

from pallas_kernels.errors import UserError

MESSAGE_BYTES = 2048


def connect(
    cluster: str | None, coordinator: str | None, processes: int | None, process_id: int | None
) -> None:
    """Joins the other hosts. With nothing given it contacts nothing, and detects nothing."""
    explicit = (coordinator, processes, process_id)
    if cluster is not None:
        # JAX tells the kinds of Cloud TPU apart by itself.
        method = "slurm" if cluster == "slurm" else None
        try:
            jax.distributed.initialize(
                *explicit, cluster_detection_method=method, **_bind(coordinator)
            )
        except (ValueError, KeyError) as error:
            raise UserError(f"this is no {cluster} job ({error}); drop --cluster") from None
    elif explicit != (None, None, None):
        if coordinator is None or processes is None or process_id not in range(processes):
            raise UserError(
                "give all of --coordinator=HOST:PORT, --num_processes=N and --process_id below N"
            )
        jax.distributed.initialize(
            *explicit, cluster_detection_method="deactivate", **_bind(coordinator)
        )
    if jax.distributed.is_initialized() and jax.default_backend() == "cpu":
        # There, programs read back from the cache deadlock in their collectives.
        jax.config.update("jax_enable_compilation_cache", False)


def _bind(coordinator: str | None) -> dict[str, Any]:
    """A coordinator on loopback stays there; by default it would listen on every interface."""
    if coordinator is None:
        return {}
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdigit():
        raise UserError(f"--coordinator looks like 10.0.0.1:1234, not {coordinator!r}")
    try:
        loopback = ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        loopback = host == "localhost"
    return {"coordinator_bind_address": coordinator} if loopback else {}


def is_first() -> bool:
    # Asked in this order so that a command that needs no device starts none.
    return not jax.distributed.is_initialized() or jax.process_index() == 0


def on_any(flag: bool) -> bool:
    """Whether `flag` holds on any host. Every host must ask."""
    if jax.process_count() == 1:
        return flag
    with jax.set_mesh(None):
        return bool(multihost_utils.process_allgather(np.array(flag)).any())


def on_first(action: Callable[[], Any]) -> Any:
    """Runs `action` on the first host while the rest wait. Its mistake is raised on them all."""
    if jax.process_count() == 1:
        return action()
    result, message = None, b""
    try:
        result = action() if is_first() else None
    except (UserError, OSError) as error:
        message = str(error).encode()[:MESSAGE_BYTES]
    with jax.set_mesh(None):
        padded = np.frombuffer(message.ljust(MESSAGE_BYTES), np.uint8)
        message = np.asarray(multihost_utils.broadcast_one_to_all(padded), np.uint8).tobytes()
    if message.strip():
        raise UserError(message.strip().decode(errors="ignore"))
    return result


class Preemption:
    """Turns SIGTERM to any host into one step at which they all stop."""

    def __enter__(self) -> Self:
        self._signalled, self._previous = False, None
        # Among several hosts, JAX's own handler is already listening.
        alone = not jax.distributed.is_initialized()
        if alone and threading.current_thread() is threading.main_thread():
            self._previous = signal.signal(signal.SIGTERM, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._previous is not None:
            signal.signal(signal.SIGTERM, self._previous)

    def reached(self, step: int) -> bool:
        """Call it at every step, on every host."""
        return self._signalled or multihost_utils.reached_preemption_sync_point(step)

    def _note(self, *_: object) -> None:
        self._signalled = True
