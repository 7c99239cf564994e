"""How many full-attention layers does composition need, and can recurrent ones stand in?"""

from absl import flags
from etils import epath

from based_jax.sweeps.rows import Row
from based_jax.sweeps.runner import Sweep
from experiments import composition_sweep, hops_sweep, sweep_program

SWEEPS = {"hops": hops_sweep, "composition": composition_sweep}


def define_flags(values: flags.FlagValues) -> None:
    text = "If unset, hops at `laptop` scale and composition at the others."
    flags.DEFINE_enum("task", None, list(SWEEPS), text, values)


def plan(values: flags.FlagValues) -> Sweep:
    task = values.task or ("hops" if values.scale == "laptop" else "composition")
    return SWEEPS[task].plan(values)


def draw(rows: list[Row], workdir: epath.Path) -> None:
    SWEEPS[rows[0]["config"]["task"]["kind"]].draw(rows, workdir)


if __name__ == "__main__":
    raise SystemExit(sweep_program.main("hierarchy", __doc__, plan, draw, define_flags, brief=True))
