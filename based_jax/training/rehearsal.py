"""Compiles the real training step for devices that are not there."""

import collections
import re
from typing import Any

import jax
import jax.numpy as jnp

from based_jax.chips import data_sheet
from based_jax.config.schema import Config
from based_jax.data.batches import Batch
from based_jax.mesh import BatchLayout, make_mesh
from based_jax.model.flops import training_flops
from based_jax.training.step import Trainer
from pallas_kernels.dispatch import record_choices
from pallas_kernels.targets import absent_devices

_COLLECTIVE = re.compile(
    r" (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)


def lower_step(trainer: Trainer) -> jax.stages.Lowered:
    config, mesh = trainer.config, trainer.mesh
    layout, length = BatchLayout(mesh, config.train.batch_size), config.length
    shape = layout.batch_size, length
    ids = jax.ShapeDtypeStruct(shape, jnp.int32, sharding=layout.sharding(length))
    batch = Batch(ids, ids, ids if config.data.isolate_documents else None)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return trainer.step.lower(trainer.abstract_state(), batch, 0.0)


def rehearse(config: Config, target: str) -> dict[str, Any]:
    """What one step needs on each chip of `target`. Collectives are counted in the code."""
    devices = absent_devices(target)
    trainer = Trainer(config, make_mesh(config.mesh, devices))
    with record_choices() as backends:
        lowered = lower_step(trainer)
    sheet = data_sheet(devices[0].device_kind)
    tokens = config.train.batch_size * config.length
    report = {
        "target": target,
        "chips": len(devices),
        "mesh": [f"{axis}={size}" for axis, size in trainer.mesh.shape.items()],
        "kernels": sorted(backends),
        "model_flops_per_step": tokens * training_flops(trainer.blueprint, config.length),
        "capacity_bytes_per_chip": sheet and sheet.memory_bytes,
    }
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        # The TPU compiler refuses a program that does not fit.
        said = " ".join(str(error).split())[:300]
        return report | {"fits": False, "memory_bytes_per_chip": _needed(said), "compiler": said}
    plan: Any = compiled.memory_analysis()
    needed = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    needed += plan.temp_size_in_bytes + plan.generated_code_size_in_bytes
    counts = collections.Counter(_COLLECTIVE.findall(compiled.as_text() or ""))
    return report | {
        "fits": sheet and needed <= sheet.memory_bytes,
        "memory_bytes_per_chip": needed,
        "activation_bytes_per_chip": plan.temp_size_in_bytes,
        "collectives": [{"kind": kind, "count": count} for kind, count in sorted(counts.items())],
    }


def _needed(message: str) -> int | None:
    """The first size in the compiler's refusal."""
    match = re.search(r"([\d.]+)([KMGT])\b|size=(\d+)", message)
    if match is None:
        return None
    return int(match[3] or float(match[1]) * 1024 ** (1 + "KMGT".index(match[2])))
