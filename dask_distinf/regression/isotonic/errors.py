"""The standard errors of the levels' means, under either type of weights."""

from typing import NamedTuple

import numpy as np

from dask_distinf.models.covariance import shrink_sandwich_variance
from dask_distinf.regression.isotonic.segments import Segments
from dask_distinf.summaries.blocks import Array

# The sum of squares, in pooled variances, that a level of equal values may have missed by chance.
_UNOBSERVED_SQUARES = 12


class _EffectiveLevels(NamedTuple):
    """For each level, the sums of unweighted rows whose mean would have the same variance."""

    sums: Array  # Row k has the sums of y^k, so row 0 is Kish's effective number of rows.
    residual_df: Array  # The expected sum of squared residuals, for errors of unit variance.
    fraction_fourths: Array  # The sum of the fourth powers of the observations' fractions of the level's weight.


def _compute_effective_levels(levels: Segments) -> _EffectiveLevels:
    sizes = levels.sizes
    if not len(levels.sampling_sums):
        return _EffectiveLevels(levels.sums, residual_df=sizes - 1, fraction_fourths=1 / sizes**3)
    *sums, weight_cubes, weight_fourths, _ = levels.sampling_sums
    weight_squares = sums[0]
    effective_sizes = sizes**2 / weight_squares
    return _EffectiveLevels(
        sums=np.array(sums) * effective_sizes / weight_squares,
        residual_df=np.maximum(effective_sizes * (1 - 2 * weight_cubes / (sizes * weight_squares)) + 1, 0),
        fraction_fourths=weight_fourths / sizes**4,
    )


def estimate_std_errors(levels: Segments, sigma: float | None) -> Array:
    """Return the standard error of each level's mean.

    Without `sigma`, its variance is shrunk toward the pooled one, and is infinite if there is no residual.
    """
    effective = _compute_effective_levels(levels)
    sizes, totals, squares, cubes, fourths = effective.sums
    if sigma:
        return sigma / np.sqrt(sizes)
    means = levels.totals / levels.sizes
    centered_squares = np.maximum(squares - means * totals - means * (totals / sizes - means) * sizes, 0)
    residual_df = effective.residual_df.sum()
    if round(residual_df, 6) < 1:
        return np.full(len(sizes), np.inf)
    pooled_variance = centered_squares.sum() / residual_df
    if not pooled_variance:
        return np.zeros(len(sizes))
    centered_fourths = fourths - 4 * means * cubes + 6 * means**2 * squares - 4 * means**3 * totals + means**4 * sizes
    # A level of equal values, as of zeros and ones, may have missed another value by a row or two.
    is_constant = centered_squares <= 1e-9 * pooled_variance * sizes
    centered_squares[is_constant] = pooled_variance * np.minimum(
        effective.residual_df[is_constant], _UNOBSERVED_SQUARES
    )
    variances = centered_squares / sizes / np.maximum(effective.residual_df, 1)
    shrunk_variances = shrink_sandwich_variance(
        variances,
        pooled_variance / sizes,
        sums=np.array([variances, 1 / sizes, effective.fraction_fourths]),
        variance=pooled_variance,
        kurtosis=centered_fourths.sum() / residual_df / pooled_variance**2,
    )
    return np.sqrt(shrunk_variances)
