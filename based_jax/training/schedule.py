"""The learning rate. It is computed on the host, so changing it compiles nothing."""

import math
from typing import NamedTuple

from based_jax.config.schema import OptimizerConfig


class Schedule(NamedTuple):
    """A line from `initial` to `peak` over `warmup` steps, then a fall.

    That is a half cosine, or if `linear` a line, from `start_rate` at step `start` to `final` at
    step `end`. The rate changes once in `hold` steps.
    """

    initial: float
    peak: float
    final: float
    warmup: int
    start: int
    start_rate: float
    end: int
    hold: int
    linear: bool = False

    @classmethod
    def of(cls, config: OptimizerConfig, steps: int) -> "Schedule":
        warmup = steps // 100 if config.warmup_steps is None else config.warmup_steps
        peak = config.learning_rate
        initial = min(config.initial_rate, peak)
        final = config.final_fraction * peak
        linear, start = config.schedule == "wsd", warmup
        if linear:
            fall = steps // 5 if config.decay_steps is None else config.decay_steps
            start = max(warmup, steps - fall)
        return cls(initial, peak, final, warmup, start, peak, steps, config.hold_steps, linear)

    def rate(self, step: int) -> float:
        """The rate of the update that follows `step` earlier ones."""
        step -= step % self.hold
        if step < self.warmup:
            return self.initial + (self.peak - self.initial) * step / self.warmup
        done = min(1.0, max(0, step - self.start) / max(1, self.end - self.start))
        left = 1 - done if self.linear else (1 + math.cos(math.pi * done)) / 2
        return self.final + (self.start_rate - self.final) * left

    def ending_as(self, wanted: "Schedule", step: int) -> "Schedule":
        """Moves the end of a run that has reached `step`, with no jump in the rate."""
        if wanted.end == self.end:
            return self
        # The rate is held until the new fall is due, whether or not an earlier one has begun.
        start = max(self.warmup, step, wanted.start if self.linear else 0)
        rate = self.rate(step) if step > self.warmup else self.start_rate
        return self._replace(start=start, start_rate=rate, end=wanted.end)

    def branched_at(self, step: int) -> "Schedule":
        """A branch that starts late still makes the whole of its fall."""
        return self._replace(start=max(self.start, step)) if self.linear else self
