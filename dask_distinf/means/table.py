"""Inference on each feature separately: its estimate, interval and p-values."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

from dask_distinf.means.counts import has_binary_moments, is_binary, is_rare_binary, run_count_tests
from dask_distinf.means.hypothesis import CONTRASTS, ErrorVariances, MeanDifferences
from dask_distinf.means.skewness import (
    compute_mean_skewness,
    compute_pooling_increments,
    compute_variance_slopes,
    estimate_gamma_skewness,
    is_too_skewed,
    scale_skewness,
)
from dask_distinf.numerics.multiplicity import adjust_holm
from dask_distinf.numerics.tails import log_t_two_sided
from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.column_moments import ColumnMoments
from dask_distinf.summaries.terms import get_term_names

COLUMNS = ("estimate", "std_error", "statistic", "p_value", "ci_lower", "ci_upper", "log_p_value", "p_adjusted")


class FeatureTests(NamedTuple):
    """The test of each term."""

    errors: ErrorVariances
    variance_slopes: Array
    statistics: Array
    log_pvalues: Array
    conservative_log_pvalues: Array  # Those that are adjusted for multiplicity.
    proportion_indices: Array  # The terms that get an interval for a proportion.


def compute_welch_errors(moments: ColumnMoments) -> ErrorVariances:
    """Return the errors of one or two groups with separate variances."""
    parts = moments.variances / moments.sizes[:, None]
    variances = parts.sum(axis=0)
    fractions = np.divide(parts, variances, out=np.ones_like(parts), where=variances > 0)
    return ErrorVariances(variances, df=1 / (fractions**2 / (moments.sizes - 1)[:, None]).sum(axis=0))


def compute_pooled_errors(moments: ColumnMoments) -> ErrorVariances:
    """Return the errors of groups with equal variances."""
    df = moments.sizes.sum() - len(moments.sizes)
    return ErrorVariances(moments.within_squares / df * (1 / moments.sizes).sum(), np.full(len(moments.terms), df))


def _pool_skewed_columns(moments: ColumnMoments, welch: ErrorVariances) -> ErrorVariances:
    """Return `welch`, with the pooled variance where the smaller group may have missed the tail of a column."""
    if len(moments.labels) == 1 or not (increments := compute_pooling_increments(moments)).any():
        return welch
    skewness = scale_skewness(estimate_gamma_skewness(moments, int(moments.sizes.argmax())), moments.sizes)
    mask = is_too_skewed(skewness, len(increments)) & ~has_binary_moments(moments)
    return welch._replace(variances=welch.variances + increments * mask)


def _run_t_tests(differences: MeanDifferences, errors: ErrorVariances, slopes: Array) -> tuple[Array, Array]:
    """Return each term's t statistic and log p-value. A skewed term uses its variance at the null, if larger."""
    values = differences.values
    is_certain = differences.constant_mask | (errors.variances == 0)
    statistics = values / np.sqrt(np.where(is_certain, 1, errors.variances + (-values * slopes).clip(0)))
    statistics = np.where(is_certain & (values != 0), np.copysign(np.inf, values), statistics)
    return statistics, log_t_two_sided(statistics, errors.df)


def run_feature_tests(
    differences: MeanDifferences,
    errors: ErrorVariances | None = None,
    *,
    variance_slopes: Array | None = None,
    is_pooled: bool = False,
) -> FeatureTests:
    """Return a t test of each term, or for a binary term an exact test.

    `errors` and `variance_slopes` replace those of independent rows. On a skewed column, Welch's test rejects too often
    when the smaller group misses the rare large values, and the pooled test when it includes one. So the conservative
    p-value is the larger of the two.
    """
    moments = differences.moments
    welch = compute_welch_errors(moments)
    pooled = compute_pooled_errors(moments)
    if variance_slopes is None:
        variance_slopes = compute_variance_slopes(compute_mean_skewness(moments), welch.variances)
    has_independent_rows = errors is None
    if errors is None:
        errors = pooled if is_pooled else _pool_skewed_columns(moments, welch)
        alternative = welch if is_pooled else pooled
    else:
        alternative = errors._replace(variances=errors.variances + (pooled.variances - welch.variances).clip(0))
    statistics, log_pvalues = _run_t_tests(differences, errors, variance_slopes)
    conservative = log_pvalues.copy()
    if len(moments.labels) == 2:
        conservative = np.maximum(log_pvalues, _run_t_tests(differences, alternative, variance_slopes)[1])
    binary = np.flatnonzero(is_binary(differences) if has_independent_rows else is_rare_binary(differences))
    if len(binary):
        scores, exact_log_pvalues = run_count_tests(differences, binary)
        # The counts of dependent rows may only increase a p-value.
        is_replaced = (exact_log_pvalues > log_pvalues[binary]) | has_independent_rows
        statistics[binary[is_replaced]] = scores[is_replaced]
        log_pvalues[binary[is_replaced]] = exact_log_pvalues[is_replaced]
        conservative[binary] = log_pvalues[binary]
    return FeatureTests(
        errors=errors,
        variance_slopes=variance_slopes,
        statistics=statistics,
        log_pvalues=log_pvalues,
        conservative_log_pvalues=conservative,
        proportion_indices=binary if has_independent_rows else binary[:0],
    )


def _compute_wilson_radii(proportions: Array, sizes: Array, confidence_level: float) -> tuple[Array, Array]:
    """Return how far Wilson's interval, or Newcombe's for a difference, extends below and above the estimate."""
    pseudo_fraction = ndtri((1 + confidence_level) / 2) ** 2 / sizes
    radii = np.sqrt(pseudo_fraction * proportions * (1 - proportions) + pseudo_fraction**2 / 4) / (1 + pseudo_fraction)
    offsets = pseudo_fraction * (0.5 - proportions) / (1 + pseudo_fraction) * CONTRASTS[len(proportions)][:, None]
    return np.linalg.norm(radii - offsets, axis=0), np.linalg.norm(radii + offsets, axis=0)


def compute_intervals(
    moments: ColumnMoments,
    errors: ErrorVariances,
    *,
    variance_slopes: Array,
    proportion_indices: Array,
    confidence_level: float,
) -> tuple[Array, Array, Array]:
    """Return the estimates, and the lower and upper bounds of the values that the t tests do not reject."""
    critical_values = stdtrit(errors.df, (1 + confidence_level) / 2)
    estimates = CONTRASTS[len(moments.labels)] @ moments.means
    offsets = (np.outer([-1, 1], variance_slopes) * critical_values**2 / 2).clip(0)
    below, above = offsets + np.hypot(offsets, critical_values * np.sqrt(errors.variances))
    if len(proportion_indices):
        proportions = moments.means[:, proportion_indices].clip(0, 1)
        radii = _compute_wilson_radii(proportions, moments.sizes[:, None], confidence_level)
        below[proportion_indices], above[proportion_indices] = radii
    return estimates, estimates - below, estimates + above


def widen_clustered_proportions(
    table: pd.DataFrame, indices: Array, cluster_count: int, confidence_level: float
) -> pd.DataFrame:
    """Return one sample's `table` with the intervals at `indices` extended to Wilson's at the effective sample size.

    That size is the number of independent rows that would give the same standard error. For a proportion of zero or
    one it is `cluster_count`.
    """
    proportions = table["estimate"].to_numpy()[indices].clip(0, 1)
    variances = table["std_error"].to_numpy()[indices] ** 2
    sizes = np.full(len(indices), float(cluster_count))
    row_variances = proportions * (1 - proportions)
    np.divide(row_variances, variances, out=sizes, where=(row_variances > 0) & (variances > 0))
    below, above = _compute_wilson_radii(proportions[None], sizes[None], confidence_level)
    lower = table["ci_lower"].to_numpy(copy=True)
    upper = table["ci_upper"].to_numpy(copy=True)
    lower[indices] = np.minimum(lower[indices], proportions - below).clip(0)
    upper[indices] = np.maximum(upper[indices], proportions + above).clip(max=1)
    return table.assign(ci_lower=lower, ci_upper=upper)


def build_feature_table(differences: MeanDifferences, tests: FeatureTests, confidence_level: float) -> pd.DataFrame:
    """Return the table of `MeanTestResult.summary`."""
    moments = differences.moments
    estimates, lower, upper = compute_intervals(
        moments,
        tests.errors,
        variance_slopes=tests.variance_slopes,
        proportion_indices=tests.proportion_indices,
        confidence_level=confidence_level,
    )
    table = {
        "estimate": estimates,
        "std_error": np.sqrt(tests.errors.variances),
        "statistic": tests.statistics,
        "p_value": np.exp(tests.log_pvalues),
        "ci_lower": lower,
        "ci_upper": upper,
        "log_p_value": tests.log_pvalues,
        "p_adjusted": adjust_holm(np.exp(tests.conservative_log_pvalues)),
    }
    if len(moments.labels) == 2:
        table |= {f"mean_{label}": means for label, means in zip(moments.labels, moments.means, strict=True)}
    if differences.null.any():
        table["mu0"] = differences.null
    index = pd.Index(get_term_names(moments.terms), name="feature")
    return pd.DataFrame(np.array([*table.values()]).T, index=index, columns=pd.Index(table))
