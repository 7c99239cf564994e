"""What a static report compiles."""

import functools
from collections.abc import Callable
from typing import Any

import jax

Program = tuple[Callable[..., Any], tuple]
"""A picklable function, and the shapes and types of its arguments."""


def both_passes(function: Callable[..., Any], arguments: tuple, fixed: int = 0) -> Program:
    """`function` with the gradients of all but its last `fixed` arguments."""
    return functools.partial(_pull_back, function, len(arguments) - fixed), arguments


def _pull_back(function: Callable[..., Any], count: int, *inputs: Any) -> Any:
    results, pull_back = jax.vjp(lambda *x: function(*x, *inputs[count:]), *inputs[:count])
    return results, pull_back(results)
