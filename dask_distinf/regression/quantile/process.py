"""The quantile process: each coefficient as a spline in the quantile, with a simultaneous band."""

from typing import NamedTuple

import numpy as np

from dask_distinf.errors import ParameterError
from dask_distinf.models.table import compute_critical_values
from dask_distinf.summaries.blocks import Array

_DRAW_COUNT = 4000
_NORMAL_DF = 100  # From here on, the band treats the variances as known.


class Band(NamedTuple):
    """The standard errors along one coefficient's curve, and the multiple of them that bounds all of it."""

    std_errors: Array
    critical_value: float


def build_spline_matrix(fitted_quantiles: Array, quantiles: Array, knot_count: int | None) -> Array:
    """Return the matrix that maps values at `fitted_quantiles` to their spline at `quantiles`."""
    from scipy.interpolate import make_interp_spline, make_lsq_spline

    order = np.argsort(fitted_quantiles)
    grid = fitted_quantiles[order]
    values = np.eye(len(grid))[order]
    is_in_range = (grid[0] - 1e-12 <= quantiles) & (quantiles <= grid[-1] + 1e-12)
    if not (len(quantiles) and quantiles.ndim == 1 and is_in_range.all()):
        raise ParameterError(f"quantiles must lie within the fitted quantiles, from {grid[0]:g} to {grid[-1]:g}.")
    if knot_count is None:
        return make_interp_spline(grid, values, k=min(3, len(grid) - 1))(quantiles)
    if knot_count not in range(len(grid) - 3):
        raise ParameterError(f"knots={knot_count!r} needs four more fitted quantiles than that; there are {len(grid)}.")
    knots = np.interp(np.linspace(1, len(grid) - 2, int(knot_count) + 2)[1:-1], np.arange(len(grid)), grid)
    return make_lsq_spline(grid, values, np.concatenate([[grid[0]] * 4, knots, [grid[-1]] * 4]))(quantiles)


def compute_band(spline_matrix: Array, covariance: Array, df: float, confidence_level: float) -> Band:
    """Return the band of the spline through estimates with this `covariance`, by simulating the largest t statistic."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    factor = spline_matrix @ eigenvectors * np.sqrt(eigenvalues.clip(0))
    std_errors = np.linalg.norm(factor, axis=1)
    factor /= np.maximum(std_errors, 1e-300)[:, None]
    rank = factor.shape[1]
    rng = np.random.default_rng(0)
    statistics = np.abs(rng.standard_normal((_DRAW_COUNT, rank)) @ factor.T)
    if df < _NORMAL_DF:  # Each point has its own variance estimate. Bartlett's decomposition draws them jointly.
        integer_df = max(int(df), 1)
        squares = np.full(statistics.shape, 1e-300)
        for index in range(min(integer_df, rank)):
            column = rng.standard_normal((_DRAW_COUNT, rank - index))
            column[:, 0] = np.sqrt(rng.chisquare(integer_df - index, _DRAW_COUNT))
            squares += (column @ factor[:, index:].T) ** 2
        statistics /= np.sqrt(squares / integer_df)
    simulated = float(np.quantile(statistics.max(axis=1), confidence_level))
    return Band(std_errors, critical_value=max(simulated, float(compute_critical_values(df, confidence_level))))
