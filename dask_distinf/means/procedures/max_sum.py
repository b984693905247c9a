"""The max-sum test, which combines the features' own tests by their largest z-score and their sum of squares.

It inverts no covariance matrix. Hotelling's test does, and so magnifies contrasts between correlated columns, whose
variance may come from a few outliers that the sample lacks. The maximum detects a large shift in a few features, and
the sum a small shift in many.
"""

import math

import numpy as np
from scipy.special import ndtri_exp

from dask_distinf.errors import format_names
from dask_distinf.means.counts import find_violated_numbers, is_binary
from dask_distinf.means.hypothesis import Significance, TestResult
from dask_distinf.means.procedures.quadratic import compute_quadratic_tail, estimate_cube_trace, estimate_square_trace
from dask_distinf.means.sample import Sample
from dask_distinf.means.skewness import compute_mean_skewness, describe_skewness
from dask_distinf.means.table import run_feature_tests
from dask_distinf.summaries.blocks import Array


def combine_feature_tests(log_pvalues: Array, correlation: Array, df: float) -> Significance:
    """Return the test whose statistic is the sum of the squared z-scores of `log_pvalues`.

    `correlation` is an estimate with `df` degrees of freedom of the z-scores' correlation matrix, or any matrix with
    the same nonzero eigenvalues. The p-value is Sidak's adjustment of the smaller of the maximum's and the sum's.
    """
    count = len(log_pvalues)
    if not count:
        return Significance(0.0, 0.0)
    statistic = float(np.sum(ndtri_exp(log_pvalues - math.log(2)) ** 2))
    max_log_pvalue = min(float(log_pvalues.min()) + math.log(count), 0.0)
    if count == 1 or statistic == math.inf:
        return Significance(statistic, max_log_pvalue)
    df = max(df, 4)
    square_trace = max(estimate_square_trace(correlation, df), count)
    cube_trace = max(estimate_cube_trace(correlation, df), square_trace**2 / count)
    sum_log_pvalue = compute_quadratic_tail(statistic - count, 2 * square_trace, 8 * cube_trace).log_pvalue
    smaller = min(max_log_pvalue, sum_log_pvalue)
    return Significance(statistic, min(smaller + math.log(2 - math.exp(smaller)), 0.0))


def to_correlation(covariance: Array) -> Array:
    """Return the correlation matrix, in which a term without variance is independent of the others."""
    scales = 1 / np.sqrt(np.where(covariance.diagonal() > 0, covariance.diagonal(), np.inf))
    correlation = covariance * scales * scales[:, None]
    np.fill_diagonal(correlation, 1)
    return correlation


def run_max_sum_test(sample: Sample) -> TestResult:
    """Run the test on independent rows."""
    differences = sample.differences
    moments = sample.moments
    if rejection := differences.reject_with_certainty("max_sum", find_violated_numbers(differences)):
        return rejection
    tested = differences.select_terms("none")
    tested = differences.drop_duplicates(tested, products=sample.take_scatters(tested.indices).sum(axis=0))
    tests = run_feature_tests(differences)
    significance = combine_feature_tests(
        tests.conservative_log_pvalues[tested.indices],
        to_correlation(sample.take_scatters(tested.indices).sum(axis=0)),
        df=moments.sizes.sum() - len(moments.sizes),
    )
    notes = describe_skewness(moments.terms, compute_mean_skewness(moments) * ~is_binary(differences), "rows")
    if moments.cubes is None and len(moments.labels) == 1:
        notes = ["Moments hold no skewness, so it is not corrected for. For that, pass the rows."]
    if len(zero_indices := np.flatnonzero(is_binary(differences) & ~moments.means.any(axis=0))):
        notes.append(
            f"Every row is zero in {format_names(moments.terms[j].name for j in zero_indices.tolist())}, which is "
            "tested as a 0/1 flag. If it can take larger values, the sample may just lack them, and the p-value is "
            "too small."
        )
    return TestResult("max_sum", significance, moments, tested.exclusions, tuple(notes))
