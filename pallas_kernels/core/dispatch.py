"""Which back end runs an operation. A named one runs or raises; only `auto` falls back."""

import concurrent.futures
import contextlib
import contextvars
import dataclasses
import importlib
import re
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_kernels.errors import UserError

PORTABLE = ("reference", "xla")
OLDEST_JAX_FOR_FUSED = (0, 11, 2)


class Choice(NamedTuple):
    """A back end's name, and why it was chosen."""

    implementation: str
    reason: str


class Avoidable(str):
    """An obstacle that a setting would remove, so `auto` warns if it then falls back to XLA."""


class Chip(NamedTuple):
    """The kind of device being compiled for, and whether this process has one."""

    platform: str
    kind: str
    present: bool

    @property
    def family(self) -> str:
        """`cpu`, `tpu`, `hopper`, or `gpu` for any other GPU."""
        if self.platform in ("cpu", "tpu"):
            return self.platform
        return "hopper" if re.search(r"\bG?H(100|200|800|20)\b", self.kind) else "gpu"


def target_chip() -> Chip:
    """The chip of the mesh in use, or else of the default device."""
    device: Any = jax.sharding.get_abstract_mesh().abstract_device
    if device is None:
        device = jax.config.jax_default_device
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    platform = getattr(device, "platform", jax.default_backend())
    present = platform == "cpu" or jax.local_devices()[0].device_kind == device.device_kind
    return Chip(platform, device.device_kind, present)


_recorded: contextvars.ContextVar[set[str] | None] = contextvars.ContextVar("chosen", default=None)


@contextlib.contextmanager
def record_choices() -> Iterator[set[str]]:
    """Collects the names of the back ends that are chosen while a function is traced."""
    names: set[str] = set()
    token = _recorded.set(names)
    try:
        yield names
    finally:
        _recorded.reset(token)


@dataclasses.dataclass(frozen=True)
class Operation:
    """An operation's back ends, each a module of `package` with `unsupported` and `attend`.

    Attributes:
        package: where the modules are.
        fused: each fused back end, best first, with the chip families that it runs on.
        verdicts: the self-checks that have run, each with its failure.
        warned: the cases and reasons for which `auto` has told of an `Avoidable` obstacle.
    """

    package: str
    fused: Mapping[str, tuple[str, ...]]
    verdicts: dict[Hashable, str | None] = dataclasses.field(default_factory=dict)
    warned: set[Hashable] = dataclasses.field(default_factory=set)

    def load(self, name: str) -> ModuleType:
        return importlib.import_module(f"{self.package}.{name}")

    def run_with(self, choice: Choice) -> ModuleType:
        if (names := _recorded.get()) is not None:
            names.add(choice.implementation)
        return self.load(choice.implementation)

    def obstacle(self, name: str, *args: Any) -> str | None:
        """Why the back end cannot take these arguments, if it cannot."""
        if name in self.fused and jax.__version_info__ < OLDEST_JAX_FOR_FUSED:
            return f"it needs JAX 0.11.2 and Python 3.12, and this is JAX {jax.__version__}"
        try:
            return self.load(name).unsupported(*args)
        except ImportError as error:
            return f"it cannot be imported ({error})"

    def runnable(self, *args: Any) -> list[str]:
        """XLA, and the fused back ends that take these arguments on this chip."""
        family = target_chip().family
        fused = (name for name, families in self.fused.items() if family in families)
        return [*(name for name in fused if self.obstacle(name, *args) is None), "xla"]

    def choose(
        self,
        implementation: str,
        interpret: bool,
        args: tuple,
        case: tuple,
    ) -> Choice:
        """Resolves `implementation` for the `args` of a back end's `unsupported`.

        The package's `self_check.find_failure(name, *case)` tries a back end on a small input.
        """
        names = ("auto", *PORTABLE, *self.fused)
        if implementation not in names:
            raise UserError(f"implementation must be one of {names}, not {implementation!r}")
        if implementation != "auto":
            obstacle = self.obstacle(implementation, *args)
            if obstacle is None and implementation in self.fused and not interpret:
                chip = target_chip()
                if chip.family not in self.fused[implementation]:
                    obstacle = f"the device is {chip.kind}; set interpret to run it on the CPU"
            if obstacle:
                raise UserError(f"the {implementation} back end cannot run this: {obstacle}")
            return Choice(implementation, "it was asked for")

        chip = target_chip()
        obstacles = {}
        for name in (name for name, families in self.fused.items() if chip.family in families):
            obstacle = self.obstacle(name, *args)
            if obstacle is None and chip.present:
                obstacle = self._verdict(name, case)
            if obstacle is None:
                return Choice(name, f"it is the fused kernel for {chip.kind}")
            obstacles[name] = obstacle
        reason = "; ".join(f"not {name}: {obstacle}" for name, obstacle in obstacles.items())
        avoidable = any(isinstance(obstacle, Avoidable) for obstacle in obstacles.values())
        if avoidable and (case, reason) not in self.warned:
            self.warned.add((case, reason))
            warnings.warn(f"{self.package} is using XLA on {chip.kind}; {reason}", stacklevel=2)
        return Choice("xla", reason or f"there is no fused kernel for {chip.kind}")

    def _verdict(self, name: str, case: tuple) -> str | None:
        if (name, case) not in self.verdicts:
            self_check = self.load("self_check").find_failure
            # JAX keeps traces and meshes per thread, so a new thread is outside all of them.
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                failure = pool.submit(_agreed_failure, self_check, name, case).result()
            if failure:
                warnings.warn(f"{self.package}.{name} {failure}; using XLA", stacklevel=2)
            self.verdicts[name, case] = failure
        return self.verdicts[name, case]


def _agreed_failure(self_check: Callable[..., str | None], name: str, case: tuple) -> str | None:
    """Runs the check on every host, so that all of them make the same choice."""
    try:
        with jax.default_device(jax.local_devices()[0]):
            failure = self_check(name, *case)
    except Exception as error:  # Compilers' and drivers' errors share no base class.
        failure = f"{type(error).__name__}: {str(error)[:200]}"
    if jax.process_count() > 1:
        from jax.experimental import multihost_utils

        if multihost_utils.process_allgather(np.array(failure is not None)).any():
            failure = failure or "it failed on another host"
    return failure and f"failed its self-check ({failure})"
