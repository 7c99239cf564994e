"""Digests of an optimiser and an objective given in Python, by which a run sees them change."""

import ast
import functools
import hashlib
import inspect
import re
import textwrap
from typing import Any

import jax
import optax

from based_jax.checkpoints.run_folder import Own
from based_jax.training.optimizers import Moment
from based_jax.training.step import Trainer


def digests(trainer: Trainer) -> Own:
    found = {}
    if trainer.own["optimizer"] is not None:
        versions = f"JAX {jax.__version__}, Optax {optax.__version__}"
        found["optimizer"] = [versions, _digest(_traced(trainer))]
    if trainer.own["objective"] is not None:
        found["objective"] = ["source", _digest(_described(trainer.own["objective"]))]
    return found


def _digest(text: str) -> str:
    return hashlib.sha256(re.sub("0x[0-9a-f]+", "", text).encode()).hexdigest()[:16]


def _traced(trainer: Trainer) -> str:
    """One update's program, which holds the rate and every other setting as constants."""

    def update(weights: Any, loss: jax.Array) -> Any:
        now, state = Moment(0, 0.0, loss, loss, True), trainer.optimizer.init(weights)
        return trainer.optimizer.apply(weights, weights, state, now, optax.tree.sum)

    weights = {name: trainer.adapted.shapes[name] for name in trainer.trained}
    return str(jax.make_jaxpr(update)(weights, 0.0))


def _described(objective: Any) -> str:
    """Its source without comments, and the plain numbers that it has bound."""
    if isinstance(objective, functools.partial):
        return _described(objective.func) + _numbers(*objective.args, *objective.keywords.values())
    function = objective if inspect.isroutine(objective) else type(objective)
    bound = [*getattr(objective, "__dict__", {}).values()]
    if inspect.isfunction(function):
        seen = inspect.getclosurevars(function)
        bound += [*seen.nonlocals.values(), *seen.globals.values(), *(function.__defaults__ or ())]
    try:
        source = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
    except (OSError, TypeError, SyntaxError):  # Typed at a prompt, or a lambda in a longer line.
        source = function.__qualname__
    return source + _numbers(*bound)


def _numbers(*values: Any) -> str:
    return repr([value for value in values if isinstance(value, int | float)])
