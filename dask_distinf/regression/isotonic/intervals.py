"""Intervals for the levels of an isotonic fit, which allow for the selection of their ranges by the data."""

import numpy as np
from scipy.special import ndtri

from dask_distinf.models.table import compute_critical_values
from dask_distinf.numerics.pivots import EqualTailed
from dask_distinf.numerics.truncated import TruncatedNormal
from dask_distinf.summaries.blocks import Array

_NEGLIGIBLE_DISTANCE = 12.0  # A neighbor this many standard errors away does not change an interval.
_BOUND_FRACTION = 0.1  # Of the error rate, which a hybrid interval spends on the simultaneous bound.


def compute_conditional_intervals(estimates: Array, std_errors: Array, confidence_level: float) -> Array:
    """Return the lower and upper ends. Given the ranges, each estimate is a normal truncated by its neighbors."""
    pivot = EqualTailed(confidence_level)
    distances = np.concatenate([[np.inf], np.abs(np.diff(estimates)), [np.inf]])
    is_increasing = estimates[0] <= estimates[-1]
    below = distances[:-1] if is_increasing else distances[1:]
    above = distances[1:] if is_increasing else distances[:-1]
    is_truncated = np.minimum(below, above) < _NEGLIGIBLE_DISTANCE * std_errors
    intervals = estimates + np.outer([-1, 1], std_errors * compute_critical_values(np.inf, confidence_level))
    for index in np.flatnonzero(np.isfinite(std_errors) & is_truncated):
        std_error = std_errors[index]
        inference = pivot(TruncatedNormal([(-below[index] / std_error, above[index] / std_error)]), 0.0)
        intervals[:, index] = estimates[index] + std_error * np.array([inference.lower, inference.upper])
    return intervals


def compute_hybrid_intervals(estimates: Array, std_errors: Array, confidence_level: float, row_count: float) -> Array:
    """Return the conditional intervals, extended to the estimates and cut to Bonferroni's bound over all ranges."""
    bound_error_rate = _BOUND_FRACTION * (1 - confidence_level)
    lower, upper = compute_conditional_intervals(estimates, std_errors, confidence_level + bound_error_rate)
    range_count = row_count * (row_count + 1) / 2
    margins = -ndtri(bound_error_rate / range_count / 2) * std_errors
    return np.array([lower.clip(estimates - margins, estimates), upper.clip(estimates, estimates + margins)])
