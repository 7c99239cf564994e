"""One model at several widths, and what that says of a wider one."""

import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import jax
from etils import epath

from based_jax.config.loading import Paths, as_config, with_paths
from based_jax.config.schema import Config
from based_jax.model.flops import training_flops
from based_jax.model.weights import Blueprint
from based_jax.model.widths import widened
from based_jax.plots import ladder as plot
from based_jax.runs import rows as stored
from based_jax.runs import summary
from based_jax.runs.workdir import Workdir
from based_jax.sweeps.api import listed
from based_jax.sweeps.runner import Point, Sweep
from based_jax.sweeps.scaling_law import LEAST_POINTS, Law
from based_jax.sweeps.search import nearest_size
from based_jax.system import hosts, runtime, storage
from pallas_kernels.errors import UserError

FORMAT, FORMAT_VERSION, RESULTS = "based-jax ladder", 1, "ladder.json"
FURTHER = 4


def ladder(
    config: Config | str | os.PathLike,
    workdir: str | os.PathLike,
    *,
    widths: Sequence[int],
    predict: Sequence[int] = (),
    verify: bool = False,
    tokens_per_parameter: float = 20,
    rates: Sequence[float] = (),
    overrides: Sequence[str] = (),
    data: Paths = (),
    eval_data: Paths = (),
    test_data: Paths = (),
) -> dict[str, Any]:
    """Trains or resumes a ladder, fits its losses, and returns what `based ladder` prints.

    Args:
        config: a config, a preset's name or a YAML file. Unless it has a `model.base_width`, that
            becomes its `model.width`.
        workdir: the ladder's folder.
        widths: at least four. Heads and the MLP grow in proportion, where they can.
        predict: widths to predict; if unset, that which takes four times the largest's compute.
        verify: also trains those, without showing them to the fit.
        tokens_per_parameter: sets each model's steps.
        rates: where the search for a learning rate starts, on the narrowest model; if unset, the
            config's rate is taken as it is.
        overrides: changes to the config.
        data: the text to train on.
        eval_data: held-out text, which chooses the rate.
        test_data: text to report on.
    """
    runtime.keep_freed_memory()
    widths, predict, rates = sorted(set(listed(widths))), listed(predict), listed(rates)
    config = with_paths(
        as_config(config, listed(overrides)), train=data, eval=eval_data, test=test_data
    )
    if len(widths) < LEAST_POINTS:
        raise UserError(f"the law has three constants, so its interval needs {LEAST_POINTS} widths")
    if config.task is not None or not 0 < tokens_per_parameter < math.inf:
        raise UserError("a ladder trains on text, for a positive number of tokens_per_parameter")
    if seen := set(predict) & set(widths):
        raise UserError(f"the width {min(seen)} is fitted, so it cannot be predicted too")
    rung = functools.cache(functools.partial(_rung, config, tokens_per_parameter))
    folder = storage.resolve(workdir)
    with jax.set_mesh(None), jax.enable_x64(False):
        points = [rung(width)[0] for width in widths]
        predict = predict or [_further(rung, widths)]
        unseen = [rung(width)[0] for width in predict]
        rows, finished = _trained(points + unseen * verify, rates, config.train.seed, folder)
    if not finished:
        return {"finished": False, "workdir": str(folder)}

    found = {result.labels["width"]: result for result in summary.results(rows)}
    name = summary.headline(rows).partition("_")[0] + "_loss"
    losses = {width: result.spread(name)[0] for width, result in found.items()}
    if diverged := [width for width in widths if not math.isfinite(losses[width])]:
        raise UserError(f"the model of width {diverged[0]} diverged; give lower --rates")
    law = Law.fit(
        [rung(width)[1]["flops"] for width in widths], [losses[width] for width in widths]
    )
    predictions = []
    for width in predict:
        loss, low, high = law.predict(rung(width)[1]["flops"])
        line = rung(width)[1] | {"loss": loss, "low": low, "high": high}
        if verify:
            line |= {"measured": losses[width], "error": loss / losses[width] - 1}
        predictions.append(line)
    result = {
        "rungs": [rung(width)[1] | {"loss": losses[width]} for width in widths],
        "score": name,
        "learning_rate": found[widths[0]].rows[0]["learning_rate"],
        "law": f"{law.floor:.4g} + {law.excess:.4g} (flops / {law.unit:.4g})^-{law.exponent:.3g}",
        "predictions": predictions,
    }

    def write(_: object, folder: epath.Path) -> None:
        text = storage.manifest_text(FORMAT, FORMAT_VERSION, result)
        Workdir(folder).write(RESULTS, text.encode())
        plot.draw(result, law.predict, folder / plot.LADDER_PLOT)

    stored.publish(rows, folder, write)
    return result | {"finished": True, "plot": str(folder / plot.LADDER_PLOT)}


def _rung(config: Config, tokens_per_parameter: float, width: int) -> tuple[Point, dict[str, Any]]:
    blueprint, batch = (
        Blueprint(widened(config.model, width)),
        config.train.batch_size * config.length,
    )
    steps = math.ceil(tokens_per_parameter * blueprint.parameters / batch)
    train = dataclasses.replace(config.train, steps=steps)
    point = Point(
        {"width": width},
        dataclasses.replace(config, model=blueprint.config, train=train),
        fixed_steps=True,
    )
    flops = steps * batch * training_flops(blueprint, config.length)
    return point, {
        "width": width,
        "parameters": blueprint.parameters,
        "tokens": steps * batch,
        "flops": flops,
    }


def _further(rung: Any, widths: list[int]) -> int:
    """It is a multiple of whatever divides all the others, so that its heads are like theirs."""
    grain = math.gcd(*widths)

    def flops(grains: int) -> int | None:
        try:
            return round(rung(grains * grain)[1]["flops"]) if grains * grain > widths[-1] else None
        except UserError:
            return None

    wanted = round(FURTHER * rung(widths[-1])[1]["flops"])
    if (grains := nearest_size(flops, wanted, widths[-1] // grain + 1)) is None:
        raise UserError("the model takes no greater width; name one with --predict")
    return grains * grain


def _trained(
    points: list[Point], rates: list[float], seed: int, folder: epath.Path
) -> tuple[list[stored.Row], bool]:
    """The rate is chosen on the first, since under `base_width` it holds for the others."""
    outputs = [RESULTS, plot.LADDER_PLOT]
    hosts.on_first(lambda: Workdir(folder).check_free(*outputs))
    rows, finished = Sweep(points[:1], rates, [seed], fair=bool(rates)).run(folder)
    if not finished:
        return rows, False
    more, finished = Sweep(points[1:], [summary.best_rate(rows)], [seed]).run(folder)
    return rows + more, finished
