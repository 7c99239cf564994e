"""The settings that every Hopper kernel is built with."""

from collections.abc import Callable
from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu


def make_kernel(body: Callable[..., None], *, interpret: bool, **options: Any) -> Any:
    """`plgpu.kernel`. An interpreted one watches for races, and needs `without_effects`."""
    # Lane semantics takes the layouts as written, where the default searches for them.
    params = plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane)
    if interpret:
        options["interpret"] = plgpu.InterpretGPUParams(detect_races=True)
    return plgpu.kernel(body, compiler_params=params, **options)
