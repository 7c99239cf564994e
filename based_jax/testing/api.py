"""Runs the contracts on a mixer or on a whole model, and reports on them."""

import contextlib
import dataclasses
from collections.abc import Collection
from typing import Any

from based_jax.config.schema import Config
from based_jax.mixers import NoMixerConfig
from based_jax.mixers.base import mixer_for
from based_jax.model.config import ModelConfig
from based_jax.testing.blame import blamed
from based_jax.testing.cases import Fault
from based_jax.testing.contracts import CONTRACTS
from based_jax.testing.rig import Rig, during
from based_jax.testing.subject import Subject, name_of, on_one_device, small_subject
from pallas_kernels.errors import UserError

LENGTH, LEAST_LENGTH = 385, 27
WHOLE = "the whole model"


class ContractError(AssertionError):
    """A mixer or a model breaks a contract. `faults` has the smallest case for each, by name."""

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
    mixer_for(mixer_config)
    return _without_faults(mixer_config, width, length, dtype, skip)


def check_model(
    model_config: ModelConfig,
    *,
    width: int | None = None,
    length: int = LENGTH,
    skip: Collection[str] = (),
) -> Report:
    """`check_mixer` for all of a model's layers together, with their blocks, MLPs and norms.

    A fault names the first layer that shows it. The model's own `dtype` is the one checked.
    """
    if not isinstance(model_config, ModelConfig):
        raise UserError(f"give a ModelConfig, such as config.model; not {model_config!r:.80}")
    return _without_faults(_distinct_layers(model_config), width, length, model_config.dtype, skip)


def examine_model(
    model: ModelConfig, width: int | None, length: int, skip: Collection[str]
) -> Report:
    return examine(_distinct_layers(model), width, length, model.dtype, skip)


def _without_faults(
    config: Any, width: int | None, length: int, dtype: str, skip: Collection[str]
) -> Report:
    report = examine(config, width, length, dtype, [skip] if isinstance(skip, str) else skip)
    if report.faults:
        faults = {contract: str(fault) for contract, fault in report.faults.items()}
        lines = (
            f"{name_of(config)} breaks the {c} contract: {case}." for c, case in faults.items()
        )
        causes = (fault.__cause__ for fault in report.faults.values() if fault.__cause__)
        raise ContractError("\n".join(lines), faults) from next(causes, None)
    return report


def _distinct_layers(model: ModelConfig) -> ModelConfig:
    """Our own parts know nothing of their place, so a repeated layer would show nothing new."""
    if model.has_own_parts:
        return model
    return dataclasses.replace(model, layers=tuple(dict.fromkeys(model.layer_names)), depth=None)


def check_config(
    config: Config, *, width: int | None = None, length: int = LENGTH, skip: Collection[str] = ()
) -> dict[str, Any]:
    """What `based check` prints. State is measured at the model's own width and length."""
    model = config.model
    faults: list[dict[str, str]] = []

    def row_of(name: str, checked: Any, sized: Any, skip: Collection[str]) -> dict[str, Any]:
        try:
            whole = Subject(sized, model.width, model.dtype)
        except UserError:
            raise
        except Exception:
            whole = None  # Checked at that width, so that the report has the exception.
        report = examine(checked, width if whole else model.width, length, model.dtype, skip)
        row: dict[str, Any] = {"mixer": name}
        for contract in _wanted(model.dtype, ()):
            failed = "FAILED" if contract in report.faults else "skipped"
            row[contract] = "ok" if contract in report.passed else failed
        state_bytes, grows = _measured(whole, config.length)
        faults.extend(
            {"mixer": name, "contract": c, "case": str(f)} for c, f in report.faults.items()
        )
        return row | {"state_bytes": state_bytes, "grows": grows}

    distinct: list[Any] = []
    for name in model.layer_names:
        if model.mixers[name] not in [*distinct, NoMixerConfig()]:
            distinct.append(model.mixers[name])
    mixers = []
    for mixer in distinct:
        names = (n for n in dict.fromkeys(model.layer_names) if model.mixers[n] == mixer)
        mixers.append(row_of(", ".join(names), mixer, mixer, skip))
    # A mixer's fault would be the model's too, and would hide any other.
    whole = row_of(WHOLE, _distinct_layers(model), model, CONTRACTS if faults else skip)
    report = {"mixers": mixers, "model": [whole], "faults": faults}
    return report | {"state_length": config.length, "ok": not faults}


def examine(
    config: Any, width: int | None, length: int, dtype: str, skip: Collection[str]
) -> Report:
    contracts = _wanted(dtype, skip)
    if length < LEAST_LENGTH or (width is not None and width < 1):
        raise UserError(f"a check needs a length of {LEAST_LENGTH} or more, and a positive width")
    report = Report(width, length)
    if not contracts:
        return report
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
                    is_model = isinstance(config, ModelConfig)
                    report.faults[name] = (
                        blamed(rig, CONTRACTS[name].check, fault) if is_model else fault
                    )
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
