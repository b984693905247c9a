"""Corrections for skewed columns. A sample that misses their rare large values has a low mean and a low variance.

The smaller of two groups can use the pooled variance. One sample cannot, so it uses the variance that the column would
have at the null mean: exponential tilting changes the variance by the third central moment over the second, for each
unit that it changes the mean.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import chdtr

from dask_distinf.errors import format_names
from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.column_moments import ColumnMoments
from dask_distinf.summaries.terms import Term

_SLOPE_INFLATION = 1.5  # A sample that misses the tail understates the skewness too. Set by simulation.
_MAX_RELIABLE_SKEWNESS = 0.2  # Of an estimate. This is Cochran's rule: n above 25 times the squared skewness of a row.


def scale_skewness(row_skewness: Array, sizes: Array) -> Array:
    """Return the skewness of the mean, or of the difference of means, of groups of `sizes` rows."""
    signs = np.array([1, -1])[: len(sizes)]
    return row_skewness * (signs @ sizes**-2.0) / (1 / sizes).sum() ** 1.5


def is_too_skewed(estimate_skewness: Array, term_count: int) -> Array:
    """Return the mask of the estimates of which `term_count` would shift T squared by 0.07 standard deviations."""
    return estimate_skewness**2 > 1 / (20 * np.sqrt(term_count))


def compute_pooling_increments(moments: ColumnMoments) -> Array:
    """Return what pooling adds to the variance of each difference, if the smaller group's variance is clearly lower."""
    smaller = int(moments.sizes.argmin())
    variances = moments.variances[smaller]
    other_variances = moments.variances[1 - smaller]
    df = moments.sizes[smaller] - 1
    ratios = np.divide(variances, other_variances, out=np.ones_like(variances), where=variances < other_variances)
    pooled = moments.within_squares / (moments.sizes.sum() - 2) * (1 / moments.sizes).sum()
    return (pooled - (1 / moments.sizes) @ moments.variances).clip(0) * (chdtr(df, df * ratios) < 1e-3)


def estimate_gamma_skewness(moments: ColumnMoments, group: int) -> Array:
    """Return the skewness of a gamma distribution with the group's variance and mean, or zero if that may be zero."""
    stds = np.sqrt(moments.variances[group])
    means = np.abs(moments.means[group])
    has_mean = means * np.sqrt(moments.sizes[group]) > 1.9 * stds  # Otherwise a group of zeros is not significant.
    return np.divide(2 * stds, means, out=np.zeros_like(means), where=has_mean)


def compute_mean_skewness(moments: ColumnMoments) -> Array:
    """Return the estimated skewness of each mean of one sample, or zeros if `moments` has no cubes."""
    if moments.cubes is None or (n := moments.sizes[0]) < 3:
        return np.zeros(len(moments.terms))
    is_known = np.isfinite(moments.cubes[0]) & (moments.squares[0] > 0)
    squares = np.where(is_known, moments.squares[0], 1)
    return np.where(is_known, moments.cubes[0], 0) / squares / np.sqrt(squares) * np.sqrt(n * (n - 1)) / (n - 2)


def compute_variance_slopes(estimate_skewness: Array, variances: Array) -> Array:
    """Return the derivative of each estimate's variance by its true value, or zero if the estimate is not skewed."""
    mask = is_too_skewed(estimate_skewness, len(variances))
    return _SLOPE_INFLATION * estimate_skewness * np.sqrt(variances) * mask


def describe_skewness(terms: Sequence[Term], estimate_skewness: Array, unit: str) -> list[str]:
    """Return a note that names the estimates whose error rate no correction guarantees, if there are any."""
    indices = np.flatnonzero(np.abs(estimate_skewness) > _MAX_RELIABLE_SKEWNESS)
    if not len(indices):
        return []
    names = format_names(terms[j].name for j in indices.tolist())
    return [
        f"A few extreme {unit} dominate the variance of {names}. This is "
        f"corrected for, but if the population has more extreme {unit} than the sample, p-values are still too small "
        "and intervals too short."
    ]
