"""Runs the contracts on one mixer, or on each mixer of a model, and reports on them."""

import contextlib
import dataclasses
from collections.abc import Collection
from typing import Any

from based_jax.config.schema import Config
from based_jax.mixers.base import mixer_for
from based_jax.testing.cases import Fault
from based_jax.testing.contracts import CONTRACTS
from based_jax.testing.rig import Rig, during
from based_jax.testing.subject import Subject, on_one_device, small_subject
from pallas_kernels.errors import UserError

LENGTH, LEAST_LENGTH = 385, 27


class ContractError(AssertionError):
    """A mixer breaks a contract. `faults` has the smallest case found for each, by its name."""

    def __init__(self, message: str, faults: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.faults = faults or {}


@dataclasses.dataclass
class Report:
    """What the checks found.

    Attributes:
        width: the width at which the mixer was checked.
        length: the tokens in the longest sequence.
        passed: the contracts that it keeps.
        faults: the case in which it breaks each of the others.
        state_bytes: the size of one sequence's state, at that width and length.
        state_grows: whether a longer sequence needs a larger state.
        mixes: whether a token changes the next one's output. If not, the checks prove little.
        bfloat16_errors: if that type was checked, its distance from float32 at each position.
    """

    width: int | None
    length: int
    passed: list[str] = dataclasses.field(default_factory=list)
    faults: dict[str, Fault] = dataclasses.field(default_factory=dict)
    state_bytes: int | None = None
    state_grows: bool | None = None
    mixes: bool | None = None
    bfloat16_errors: list[float] | None = dataclasses.field(default=None, repr=False)


def check_mixer(
    mixer_config: Any,
    *,
    width: int | None = None,
    length: int = LENGTH,
    dtype: str = "float32",
    skip: Collection[str] = (),
) -> Report:
    """Holds a mixer to every contract, and raises `ContractError` if it breaks one.

    Args:
        mixer_config: its settings, such as `TaylorConfig(heads=2)`.
        width: the width to build it at; a small one that it accepts if unset.
        length: the tokens in the longest sequence. It should span a few of the mixer's chunks.
        dtype: `bfloat16` also compares that type with float32, in which the rest are checked.
        skip: contracts that it breaks on purpose, as a straight-through estimator does `gradients`.
    """
    report = examine(mixer_config, width, length, dtype, [skip] if isinstance(skip, str) else skip)
    if report.faults:
        name = mixer_for(mixer_config).__name__
        faults = {contract: str(fault) for contract, fault in report.faults.items()}
        lines = (f"{name} breaks the {c} contract: {case}." for c, case in faults.items())
        causes = (fault.__cause__ for fault in report.faults.values() if fault.__cause__)
        raise ContractError("\n".join(lines), faults) from next(causes, None)
    return report


def check_config(
    config: Config, *, width: int | None = None, length: int = LENGTH, skip: Collection[str] = ()
) -> dict[str, Any]:
    """What `based check` prints. State is measured at the model's own width and length."""
    model, mixers, faults = config.model, [], []
    distinct: list[Any] = []
    for name in model.layer_names:
        if model.mixers[name] not in distinct:
            distinct.append(model.mixers[name])
    for mixer in distinct:
        name = ", ".join(n for n in dict.fromkeys(model.layer_names) if model.mixers[n] == mixer)
        try:
            whole = Subject(mixer, model.width, model.dtype)
        except UserError:
            raise
        except Exception:
            whole = None  # Checked at that width, so that the report has the exception.
        report = examine(mixer, width if whole else model.width, length, model.dtype, skip)
        row: dict[str, Any] = {"mixer": name}
        for contract in _wanted(model.dtype, ()):
            failed = "FAILED" if contract in report.faults else "skipped"
            row[contract] = "ok" if contract in report.passed else failed
        state_bytes, grows = _measured(whole, config.length)
        mixers.append(row | {"state_bytes": state_bytes, "grows": grows})
        faults += [{"mixer": name, "contract": c, "case": str(f)} for c, f in report.faults.items()]
    return {"mixers": mixers, "faults": faults, "state_length": config.length, "ok": not faults}


def examine(
    config: Any, width: int | None, length: int, dtype: str, skip: Collection[str]
) -> Report:
    mixer_for(config)
    contracts = _wanted(dtype, skip)
    if length < LEAST_LENGTH or (width is not None and width < 1):
        raise UserError(f"a check needs a length of {LEAST_LENGTH} or more, and a positive width")
    report = Report(width, length)
    with on_one_device():
        try:
            with during(f"while it was built at {f'width {width}' if width else 'any width'}"):
                subject = Subject(config, width) if width else small_subject(config, length)
            rig, report.width = Rig(subject, length, skip), subject.width
        except Fault as fault:
            if isinstance(fault.__cause__, UserError):
                raise fault.__cause__ from None  # The config is refused: no contract is at fault.
            report.faults["outputs"] = fault
            return report
        for name in contracts:
            if not rig.broken.intersection(CONTRACTS[name].needs):
                try:
                    result = CONTRACTS[name].check(rig)
                except Fault as fault:
                    report.faults[name] = fault
                    rig.broken.add(name)
                else:
                    report.passed.append(name)
                    report.bfloat16_errors = result if name == "precision" else None
        report.state_bytes, report.state_grows = _measured(subject, length)
        report.mixes = None if report.faults else _mixes(rig)
    return report


def _wanted(dtype: str, skip: Collection[str]) -> list[str]:
    if dtype not in ("float32", "bfloat16"):
        raise UserError(f"dtype must be float32 or bfloat16, not {dtype!r}")
    if unknown := set(skip) - CONTRACTS.keys():
        raise UserError(f"there is no contract {min(unknown)!r}; skip among {', '.join(CONTRACTS)}")
    return [c for c in CONTRACTS if c not in skip and (c != "precision" or dtype == "bfloat16")]


def _measured(subject: Subject | None, length: int) -> tuple[int | None, bool | None]:
    with contextlib.suppress(Exception):  # The state's contract reports it.
        if subject is not None:
            size = subject.state_bytes(length)
            return size, subject.state_bytes(2 * length) > size
    return None, None


def _mixes(rig: Rig) -> bool:
    x, case = rig.x.copy(), rig.plain(rig.short)
    x[:, 20] += 1
    return bool(abs(rig.run(case, x)[0] - rig.run(case, rig.x)[0])[:, 21].max() > 1e-3)
