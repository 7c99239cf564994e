"""Which back end runs an operation. A named one runs or raises; only `auto` falls back."""

import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import jax

from pallas_kernels.core import settings, stretches, tuning, varying
from pallas_kernels.core.candidates import XLA, Candidate, Case, Decision, describe_call
from pallas_kernels.core.chips import Chip, target_chip
from pallas_kernels.core.derivatives import with_reverse_mode_of
from pallas_kernels.core.trials import Trials
from pallas_kernels.errors import UserError, warn_once

PORTABLE = ("reference", "xla")
OLDEST_JAX_FOR_FUSED = (0, 11, 2)
OLDEST_CAPABILITY = 80
# A smaller call's time is mostly its launch, so other tiles would not repay their compiling.
FEWEST_TOKENS_TO_TUNE = 4096


class Choice(NamedTuple):
    """A back end's name, and why it was chosen."""

    implementation: str
    reason: str


class Avoidable(str):
    """An obstacle that a package or a setting would remove, so `auto` warns if it takes XLA."""


@dataclasses.dataclass(frozen=True)
class Operation:
    """An operation's back ends, each a module of `package` with `unsupported` and its kernel.

    A fused one may list in `TILES` other keywords for `attend`, which `auto` times beside its own.
    If they suit only some calls, `has_room(case)` says which. If `attend` takes `stretches`,
    `blocks(case)` is the number of blocks in its narrowest kernel without them.

    Attributes:
        package: where those modules are, beside one named `self_check`.
        fused: each fused back end, likeliest first, with the chip families that it runs on.
    """

    package: str
    fused: Mapping[str, tuple[str, ...]]

    @property
    def name(self) -> str:
        return self.package.rpartition(".")[2]

    def load(self, name: str) -> ModuleType:
        return importlib.import_module(f"{self.package}.{name}")

    def obstacle(self, name: str, case: Case, chip: Chip) -> str | None:
        """Why the back end cannot take this call, if it cannot."""
        if name in self.fused:
            if chip.family == "gpu" and (chip.capability or 0) < OLDEST_CAPABILITY:
                return f"it needs an NVIDIA GPU from Ampere on, and this is {chip.kind}"
            if jax.__version_info__ < OLDEST_JAX_FOR_FUSED:
                python = "{}.{}".format(*sys.version_info)
                return Avoidable(
                    "it needs JAX 0.11.2 and Python 3.12, and this is JAX "
                    f"{jax.__version__} on Python {python}"
                )
        try:
            return self.load(name).unsupported(*case.outline())
        except ImportError as error:
            advice = "; install the `triton` extra" if name == "triton" else ""
            return Avoidable(f"it cannot be imported ({error}){advice}")

    def obstacles(self, case: Case, chip: Chip) -> dict[str, str | None]:
        """`obstacle` for each fused back end that is written for the chip."""
        return {name: self.obstacle(name, case, chip) for name in self._fused_for(chip)}

    def runnable(self, case: Case) -> list[str]:
        """The fused back ends that take this call on this chip, and XLA."""
        obstacles = self.obstacles(case, target_chip())
        return [*(name for name in obstacles if obstacles[name] is None), "xla"]

    def candidates(self, name: str, case: Case, chip: Chip | None = None) -> list[Candidate]:
        """A back end with its own plan, and then with the others that are worth timing.

        A candidate spells out its stretches, so that the self-check's few rows get the call's.
        """
        backend, chip = self.load(name), chip or target_chip()
        splits = [1]
        if hasattr(backend, "blocks") and chip.multiprocessors:
            own = stretches.enough_stretches(
                backend.blocks(case), case.length, chip.multiprocessors
            )
            finer = min(2 * own, stretches.most_stretches(case.length))
            splits = list(dict.fromkeys([own, 1, finer] if own > 1 else [1]))
        plans = [{"stretches": count} if count > 1 else {} for count in splits]
        large = not case.decodes and case.batch * case.length >= FEWEST_TOKENS_TO_TUNE
        if large and (not hasattr(backend, "has_room") or backend.has_room(case)):
            plans += [tiles | plans[0] for tiles in getattr(backend, "TILES", ())]
        return [Candidate(name, tuple(plan.items())) for plan in plans]

    def choose(self, implementation: str, interpret: bool, case: Case, gradients: bool) -> Choice:
        """The back end that `bind` would run, with or without differentiation."""
        gradients = gradients and not case.decodes
        decision = self._decide(implementation, interpret, case, gradients, target_chip())
        return Choice(decision.candidate.backend, decision.reason)

    def bind(
        self, run: Callable[..., Any], implementation: str | Candidate, interpret: bool, case: Case
    ) -> Callable[..., Any]:
        """A function of arrays, which is `run(backend, *arrays, interpret=, **tiles)`."""
        chip = target_chip()

        def call(gradients: bool, *arrays: Any) -> Any:
            decision = self._decide(implementation, interpret, case, gradients, chip)
            backend, tiles = decision.candidate
            settings.note_use(self.name, backend, gradients)
            return run(self.load(backend), *arrays, interpret=interpret, **dict(tiles))

        inference = functools.partial(call, False)
        # Every back end leaves a decoding step's gradient to XLA.
        if implementation != "auto" or case.decodes or not self._measures_on(chip):
            return varying.unaware(inference)
        # Only JAX knows whether a call is differentiated, and so whether to try its gradients.
        return varying.unaware(with_reverse_mode_of(functools.partial(call, True), inference))

    def _fused_for(self, chip: Chip) -> list[str]:
        return [name for name, families in self.fused.items() if chip.family in families]

    def _measures_on(self, chip: Chip) -> bool:
        return chip.present and bool(self._fused_for(chip)) and not settings.is_probing()

    def _decide(
        self,
        implementation: str | Candidate,
        interpret: bool,
        case: Case,
        gradients: bool,
        chip: Chip,
    ) -> Decision:
        if implementation != "auto":
            return self._named(implementation, interpret, case, chip)
        meaning = settings.meaning_of_auto()
        if settings.is_probing():
            return Decision(XLA, "the call is only a probe")
        if meaning != "auto":
            decision = Decision(Candidate(meaning), f"{settings.VARIABLE} is {meaning}")
            if self._fused_for(chip):
                warn_once(f"{decision.reason}, so no fused kernel runs on {chip.kind}")
        else:
            decision = self._best(case, gradients, chip)
        if self._measures_on(chip):
            label = self._label(case, gradients, chip)
            # The variable holds for one process, so it replaces no choice that a run has made.
            if meaning == "auto" or settings.recorded_choice(label) is None:
                settings.note_decision(label, str(decision.candidate))
        return decision

    def _named(
        self, implementation: str | Candidate, interpret: bool, case: Case, chip: Chip
    ) -> Decision:
        name = implementation.backend if isinstance(implementation, Candidate) else implementation
        names = ("auto", *PORTABLE, *self.fused)
        if name not in names:
            raise UserError(f"implementation must be one of {names}, not {implementation!r}")
        obstacle = self.obstacle(name, case, chip)
        if name in self.fused and not (obstacle or interpret or name in self._fused_for(chip)):
            obstacle = f"the device is {chip.kind}; set interpret to run it on the CPU"
        if obstacle:
            raise UserError(f"the {name} back end cannot run this: {obstacle}")
        if not isinstance(implementation, Candidate):
            implementation = self.candidates(name, case, chip)[0]
        return Decision(implementation, "it was asked for")

    def _best(self, case: Case, gradients: bool, chip: Chip) -> Decision:
        obstacles = self.obstacles(case, chip)
        if not obstacles:
            return Decision(XLA, f"there is no fused kernel for {chip.kind}")
        if reason := case.left_to_xla(chip):
            return Decision(XLA, reason)
        usable = [name for name in obstacles if obstacles[name] is None]
        refusals = {name: obstacle for name, obstacle in obstacles.items() if obstacle}
        if chip.present:
            decision = tuning.fastest_right(
                Trials(self.name, self.load("self_check"), case, gradients),
                tuple(plan for name in usable for plan in self.candidates(name, case, chip)),
                settings.recorded_choice(self._label(case, gradients, chip)),
            )
        elif usable:
            own = self.candidates(usable[0], case, chip)[0]
            decision = Decision(own, f"it is the fused kernel for {chip.kind}")
        else:
            decision = Decision(XLA, "")
        for name, obstacle in refusals.items():
            if decision.candidate == XLA and isinstance(obstacle, Avoidable):
                warn_once(f"XLA runs on {chip.kind} in place of the {name} back end: {obstacle}")
        reasons = [decision.reason, *(f"not {name}: {why}" for name, why in refusals.items())]
        return Decision(decision.candidate, "; ".join(filter(None, reasons)))

    def _label(self, case: Case, gradients: bool, chip: Chip) -> str:
        return f"{chip.kind}: {describe_call(self.name, case, gradients)}"
