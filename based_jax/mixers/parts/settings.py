"""A base for configs that can take over settings from the layer that they replace."""

import dataclasses
from typing import Any, Self


class Inheriting:
    """Remembers which fields the caller named, since a value may also equal its default."""

    def __new__(cls, *args: Any, **named: Any) -> Self:
        config: Any = super().__new__(cls)
        positional = [field.name for field in dataclasses.fields(config) if not field.kw_only]
        object.__setattr__(config, "_named", {*positional[: len(args)], *named})
        return config


def was_named(config: Any, field: str) -> bool:
    return not isinstance(config, Inheriting) or field in vars(config)["_named"]
