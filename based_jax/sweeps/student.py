"""Student's t distribution, for intervals from a few seeds or a few models."""

import numpy as np


def critical(freedom: float) -> float:
    """The t that 95% of draws lie within, for one degree of freedom or more."""
    # With t = √ν tan θ, the density of θ is cos^(ν - 1) θ.
    edges = np.linspace(0, np.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return float(freedom**0.5 * np.tan(np.interp(0.95, mass / mass[-1], edges[1:])))
