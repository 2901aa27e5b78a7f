"""Maximum likelihood fit of the generalized Pareto distribution."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar

Float64Array = NDArray[np.float64]

MIN_EXCESSES = 20
SHAPE_BOUNDS = (-0.9, 1.0)

_GRID = np.linspace(-16, 16, 65)


class GeneralizedPareto(NamedTuple):
    shape: float
    """The shape parameter ξ."""
    scale: float
    """The scale parameter σ."""

    def cdf(self, excess: Float64Array) -> Float64Array:
        scaled = excess / self.scale
        if self.shape == 0:
            return -np.expm1(-scaled)
        with np.errstate(divide="ignore"):
            return -np.expm1(-np.log1p(np.maximum(self.shape * scaled, -1)) / self.shape)


def fit_pareto(excess: Float64Array) -> GeneralizedPareto | None:
    """Return the fitted distribution, or None if `excess` has fewer than `MIN_EXCESSES` values or the fit fails.

    For a given θ = ξ/σ, the maximum likelihood ξ is the mean of ln(1 + θy), so the search is over θ alone. It is
    parameterized as (eᶻ − 1) / max y, which keeps every 1 + θy positive.
    """
    if len(excess) < MIN_EXCESSES or not 0 < (max_excess := excess.max()) < np.inf:
        return None

    def compute_profile_likelihood(z: float) -> tuple[float, GeneralizedPareto]:
        """Return the mean negative log-likelihood at `z`, and the corresponding distribution."""
        theta = np.expm1(z) / max_excess
        if theta == 0:
            return float(np.log(excess.mean()) + 1), GeneralizedPareto(0.0, float(excess.mean()))
        mean_log = np.log1p(theta * excess).mean()
        shape = float(np.clip(mean_log, *SHAPE_BOUNDS))
        return float(np.log(shape / theta) + (1 + 1 / shape) * mean_log), GeneralizedPareto(
            shape, float(shape / theta)
        )

    initial_z, grid_step = min(_GRID, key=lambda z: compute_profile_likelihood(z)[0]), _GRID[1] - _GRID[0]
    result = minimize_scalar(
        lambda z: compute_profile_likelihood(z)[0],
        bounds=(initial_z - grid_step, initial_z + grid_step),
        method="bounded",
    )
    return compute_profile_likelihood(float(result.x))[1] if result.success else None
