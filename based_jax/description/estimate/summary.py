"""A training step's estimate, as `based describe` reports it."""

import collections
from typing import Any

from based_jax.description.estimate.hlo import Program
from based_jax.description.estimate.timeline import KERNELS, Cost, Machine, Timeline
from based_jax.description.estimate.work import COLLECTIVES

# The share of a step spent waiting for other chips, from which a mesh is called bad.
MAX_WAITING = 0.1
# The least and the most that the estimate has been, over a step that was measured in JAX.
MEASURED_RATIOS = 0.92, 1.17


def estimate_step(
    text: str, machine: Machine, *, model_flops: float, kernel_flops: float
) -> dict[str, Any]:
    """Both counts of FLOPs are for all chips. The program's `text` does not show a kernel's."""
    timeline = Timeline(Program(text), machine)
    seconds = timeline.seconds
    if (kernels := Cost(KERNELS, in_loss=False)) in seconds:
        seconds[kernels] += machine.product_seconds(kernel_flops / machine.chips)
    total = sum(seconds.values())
    waits: dict[str, float] = collections.defaultdict(float)
    for cost in seconds:
        if cost.kind in COLLECTIVES:
            waits[cost.kind] += seconds[cost] / total
    warnings = []
    if sum(waits.values()) > MAX_WAITING:
        warnings.append(
            f"an estimated {sum(waits.values()):.0%} of the step waits for collectives, "
            f"{max(waits, key=waits.__getitem__)} above all; try another mesh, or more tokens "
            "on each chip in a microbatch"
        )
    if timeline.uncounted_loops:
        warnings.append("a loop of unknown length was counted once, so the estimate is too short")
    peak = 1e12 * machine.sheet.bfloat16_teraflops * machine.chips
    largest = sorted(seconds.items(), key=lambda item: -item[1])
    return {
        "estimated_step_seconds": total,
        "estimate_error": _error(total, machine),
        "estimated_mfu": model_flops / total / peak,
        "estimated_loss_share": sum(s for cost, s in largest if cost.in_loss) / total,
        "estimated_waiting_share": sum(waits.values()),
        "estimated_costs": [
            {"cost": "loss: " * cost.in_loss + cost.kind, "seconds": s, "share": s / total}
            for cost, s in largest
            if s >= total / 200
        ],
        "warnings": warnings,
    }


def _error(seconds: float, machine: Machine) -> str:
    if machine.torus:
        return "unknown; the estimate has not been held to any step on a TPU"
    least, most = MEASURED_RATIOS
    return (
        f"expect {seconds / most:.3g} to {seconds / least:.3g} s; for published steps in JAX on "
        f"H100s, the estimate was {least} to {most} times the measured time"
    )
