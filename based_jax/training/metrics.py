"""A run's metrics: metrics.jsonl, TensorBoard events and the loss plot."""

import json
import math
import os
from typing import Any

from etils import epath
from tensorboardX import SummaryWriter

from based_jax import plotting, storage

Row = dict[str, Any]


class MetricsLog:
    """One row for each logged step. Rows after `step`, left by a run that died, are dropped."""

    def __init__(self, folder: epath.Path, step: int) -> None:
        self.path, self.plot_path = folder / "metrics.jsonl", folder / "loss.png"
        self.rows = [row for row in read_rows(self.path) if row["step"] <= step]
        self._rewrite()
        self._events = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1)

    def write(self, row: Row) -> None:
        """Adds a row. JSON has no NaN, so a value that is not finite becomes null."""
        row = {key: value if math.isfinite(value) else None for key, value in row.items()}
        self.rows.append(row)
        for key, value in row.items():
            if key != "step" and value is not None:
                self._events.add_scalar(key, value, row["step"])
        if not storage.is_remote(self.path):
            with open(self.path, "a") as file:
                file.write(json.dumps(row) + "\n")
                file.flush()
                os.fsync(file.fileno())

    def publish(self) -> None:
        """Called before each checkpoint, so that no saved step lacks its rows."""
        if storage.is_remote(self.path):  # Objects cannot be appended to.
            self._rewrite()
        self._events.flush()

    def plot(self) -> None:
        figure, (axes,) = plotting.new_figure()
        for key, label, style in ("loss", "training", "-"), ("eval_loss", "held out", "o--"):
            points = [(row["step"], row[key]) for row in self.rows if row.get(key) is not None]
            if points:
                axes.plot(*zip(*points, strict=True), style, label=label)
                axes.legend()
        axes.set(xlabel="step", ylabel="loss (nats per token)", title=self.path.parent.name)
        plotting.save_figure(figure, self.plot_path)

    def close(self) -> None:
        self._events.close()

    def _rewrite(self) -> None:
        storage.write_atomically(self.path, "".join(json.dumps(row) + "\n" for row in self.rows))


def read_rows(path: epath.Path) -> list[Row]:
    """The complete rows. A last line with no end was cut short by a kill."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines if line.strip()]
