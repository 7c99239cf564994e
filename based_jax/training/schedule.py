"""The learning rate. It is computed on the host, so changing it compiles nothing."""

import math
from typing import NamedTuple

from based_jax.config.schema import OptimizerConfig


class Schedule(NamedTuple):
    """A line from `initial` to `peak` over `warmup` steps, then a half cosine.

    The cosine runs from `start_rate` at step `start` to `final` at step `end`. The rate changes
    once in `hold` steps.
    """

    initial: float
    peak: float
    final: float
    warmup: int
    start: int
    start_rate: float
    end: int
    hold: int

    @classmethod
    def of(cls, config: OptimizerConfig, steps: int) -> "Schedule":
        warmup = steps // 100 if config.warmup_steps is None else config.warmup_steps
        peak = config.learning_rate
        initial = min(config.initial_rate, peak)
        final = config.final_fraction * peak
        return cls(initial, peak, final, warmup, warmup, peak, steps, config.hold_steps)

    def rate(self, step: int) -> float:
        """The rate of the update that follows `step` earlier ones."""
        step -= step % self.hold
        if step < self.warmup:
            return self.initial + (self.peak - self.initial) * step / self.warmup
        done = min(1.0, max(0, step - self.start) / max(1, self.end - self.start))
        return self.final + (self.start_rate - self.final) * (1 + math.cos(math.pi * done)) / 2

    def ending_at(self, end: int, step: int) -> "Schedule":
        """Moves the end of a run that has reached `step`, with no jump in the rate."""
        if end == self.end or step <= self.warmup:
            return self._replace(end=end)
        return self._replace(start=step, start_rate=self.rate(step), end=end)
