"""Bases for the mixers' configs."""

import dataclasses
from typing import Any, Literal, Self


class Inheriting:
    """Can take over settings from the layer that it replaces.

    It remembers which fields the caller named, since a value may also equal its default.
    """

    def __new__(cls, *args: Any, **named: Any) -> Self:
        config: Any = super().__new__(cls)
        positional = [field.name for field in dataclasses.fields(config) if not field.kw_only]
        object.__setattr__(config, "_named", {*positional[: len(args)], *named})
        return config


def was_named(config: Any, field: str) -> bool:
    return not isinstance(config, Inheriting) or field in vars(config)["_named"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class KernelChoice:
    """The back end of a recurrence.

    Attributes:
        implementation: the kernel's back end.
        interpret: runs a named fused kernel on the CPU.
    """

    implementation: Literal["auto", "reference", "xla", "tpu", "triton"] = "auto"
    interpret: bool = False


def kernel_options(config: KernelChoice) -> dict[str, Any]:
    return {"implementation": config.implementation, "interpret": config.interpret}
