"""`based doctor`."""

from typing import Any

from absl import flags

FORMAT, FORMAT_VERSION = "based-jax doctor's report", 1


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_multi_integer(
        "width", [64, 112], "A head width to check.", lower_bound=1, flag_values=values
    )
    text = "A JSON file to write. The kernels are then timed too, and a crash loses only one."
    flags.DEFINE_string("report", None, text, flag_values=values)
    flags.DEFINE_integer(
        "seconds", 120, "The time limit for --report.", lower_bound=1, flag_values=values
    )


def run(values: flags.FlagValues) -> dict[str, Any]:
    if values.report is not None:
        return _write_report(values.report, values.width, values.seconds)

    from pallas_kernels.tools.diagnosis import check_kernels, describe_devices

    kernels = check_kernels(values.width)
    ok = not any(row["status"].startswith("FAILED") for row in kernels)
    return describe_devices() | {"kernels": kernels, "ok": ok}


def _write_report(name: str, widths: list[int], seconds: int) -> dict[str, Any]:
    from based_jax.system import storage
    from pallas_kernels.errors import UserError
    from pallas_kernels.tools.survey import survey

    path = storage.resolve(name)
    if path.is_dir():
        raise UserError(f"--report names a file, and {path} is a folder")
    if path.exists() and not storage.is_manifest(path, FORMAT):
        raise UserError(f"{path} is not an earlier report, and would be replaced; name a new file")
    path.parent.mkdir(parents=True, exist_ok=True)
    for report in survey(widths, seconds):
        storage.write_manifest(path, FORMAT, FORMAT_VERSION, report)
    return {key: value for key, value in report.items() if key != "unused"} | {"report": str(path)}
