"""`based doctor`."""

from typing import Any

from absl import flags


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_multi_integer(
        "width", [64, 112], "A head width to check.", lower_bound=1, flag_values=values
    )


def run(values: flags.FlagValues) -> dict[str, Any]:
    import jax

    from pallas_kernels.diagnosis import check_kernels

    kernels = check_kernels(values.width)
    return {
        "jax": jax.__version__,
        "devices": [
            {"id": d.id, "platform": d.platform, "kind": d.device_kind} for d in jax.devices()
        ],
        "kernels": kernels,
        "ok": not any(row["status"].startswith("FAILED") for row in kernels),
    }
