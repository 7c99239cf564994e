"""The fit of loss against compute: L = E + A (C / C₀)^-α."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from based_jax.sweeps.student import critical

LEAST_POINTS = 4
EXPONENTS = np.geomspace(0.005, 2, 2000)


class Law(NamedTuple):
    """C₀ is `unit`, the most compute that was fitted, so `excess` is how far that lies above E."""

    floor: float
    excess: float
    exponent: float
    unit: float
    covariance: np.ndarray
    variance: float
    freedom: int

    @classmethod
    def fit(cls, flops: Sequence[float], losses: Sequence[float]) -> "Law":
        """By least squares. For each α the rest is linear, and no loss can fall below 0."""
        unit, y = max(flops), np.array(losses)
        compute, fits = np.array(flops) / unit, []
        for exponent in EXPONENTS:
            x = compute**-exponent
            excess, floor = np.polyfit(x, y, 1)
            if floor < 0:
                excess, floor = x @ y / (x @ x), 0
            fits.append((np.square(floor + excess * x - y).sum(), floor, excess, exponent))
        error, *best = map(float, min(fits))
        freedom, slopes = len(y) - 3, _slopes(compute, best[1], best[2])
        covariance = error / freedom * np.linalg.pinv(slopes.T @ slopes)
        return cls(best[0], best[1], best[2], unit, covariance, error / freedom, freedom)

    def predict(self, flops: float) -> tuple[float, float, float]:
        """The loss of one more run, and the ends of its 95% interval by the delta method."""
        loss = self.floor + self.excess * (flops / self.unit) ** -self.exponent
        (slope,) = _slopes(np.array([flops / self.unit]), self.excess, self.exponent)
        half = (
            critical(self.freedom) * float(slope @ self.covariance @ slope + self.variance) ** 0.5
        )
        return loss, loss - half, loss + half


def _slopes(compute: np.ndarray, excess: float, exponent: float) -> np.ndarray:
    """Of each loss, by E, A and α."""
    x = compute**-exponent
    return np.stack([np.ones_like(x), x, -excess * x * np.log(compute)], axis=1)
