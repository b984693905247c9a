"""The default test of two groups with many rows for each feature: Welch's, corrected for rare and skewed columns.

Welch's test takes a group's variance from its own rows. A group that misses a column's rare values has both a low mean
and a low variance, and so is significant by mistake. Rare binary terms are therefore scored by their exact
distribution, and a skewed numeric column uses the pooled variance.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import chdtri

from dask_distinf.engine.dataset import Dataset
from dask_distinf.engine.reduction import Reduction
from dask_distinf.means.counts import add_count_scores, compute_count_distribution, is_rare_binary
from dask_distinf.means.hypothesis import MeanDifferences, MeanHypothesis, Significance, TestResult
from dask_distinf.means.procedures.hotelling import IndependentTerms
from dask_distinf.means.sample import Sample
from dask_distinf.means.skewness import (
    compute_pooling_increments,
    estimate_gamma_skewness,
    is_too_skewed,
    scale_skewness,
)
from dask_distinf.numerics.tails import UNDERFLOW, log_chi2_sf
from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.column_moments import ColumnMoments
from dask_distinf.summaries.column_pass import compute_higher_moments


def run_corrected_welch_test(dataset: Dataset | None, hypothesis: MeanHypothesis, sample: Sample) -> TestResult:
    """Run the test. With a `dataset`, one more pass measures the skewness if the result depends on it."""
    differences = sample.differences
    rare_mask = is_rare_binary(differences)
    tested = differences.select_terms("frequent")
    terms = IndependentTerms.from_sample(sample, tested.indices)
    violated = np.append(differences.violated_constants, terms.violated_indices)
    if rejection := differences.reject_with_certainty("welch", violated[~rare_mask[violated]]):
        return rejection
    normal_terms = terms.select(~rare_mask[terms.indices]) if rare_mask.any() else terms
    result = TestResult("welch", normal_terms.compute_welch(), sample.moments, tested.exclusions | terms.exclusions)
    if result.pvalue < 0.2:
        result = _pool_skewed_columns(dataset, hypothesis, differences, normal_terms, result)
    rare_indices = np.intersect1d(tested.indices[rare_mask[tested.indices]], np.append(terms.indices, violated))
    return _add_rare_terms(differences, terms, rare_indices, result) if len(rare_indices) else result


def _add_rare_terms(
    differences: MeanDifferences, terms: IndependentTerms, rare_indices: Array, result: TestResult
) -> TestResult:
    """Add the exact scores of rare terms, and correct for their correlations as Brown's method does."""
    is_rare = np.isin(terms.indices, rare_indices)
    normal_count = int((~is_rare).sum())
    df = normal_count + len(rare_indices)
    chi_squared = 0.0
    if normal_count:
        chi_squared = chdtri(normal_count, result.pvalue) if result.pvalue > 0 else result.significance.statistic
    distributions = [compute_count_distribution(differences, j) for j in rare_indices]
    statistic, pvalue = add_count_scores(chi_squared, normal_count, distributions)
    correlation = terms.scatters.sum(axis=0)
    rare_correlation = correlation[np.ix_(is_rare, is_rare)]
    cross_correlation = correlation[np.ix_(~is_rare, is_rare)]
    explained = np.sum(cross_correlation * np.linalg.solve(correlation[np.ix_(~is_rare, ~is_rare)], cross_correlation))
    sampling_bias = is_rare.sum() * (is_rare.sum() - 1 + 2 * normal_count) / terms.sizes.sum()
    inflation = 1 + max(np.sum(rare_correlation**2) - is_rare.sum() + 2 * explained - sampling_bias, 0) / df
    if pvalue < UNDERFLOW:
        log_pvalue = log_chi2_sf(statistic / inflation, df / inflation)
    else:
        corrected = log_chi2_sf(chdtri(df, pvalue) / inflation, df / inflation) if pvalue < 0.5 else -np.inf
        log_pvalue = max(np.log(pvalue), corrected)
    names = {differences.moments.terms[j].name for j in rare_indices}
    exclusions = {name: reason for name, reason in result.exclusions.items() if name not in names}
    result = replace(result, significance=Significance(float(statistic), log_pvalue, df=(df,)), exclusions=exclusions)
    return result.add_notes(
        "These are too rare for a normal approximation, and are scored by the exact distribution of their counts: "
        f"{differences.format_terms(rare_indices)}."
    )


def _pool_skewed_columns(
    dataset: Dataset | None,
    hypothesis: MeanHypothesis,
    differences: MeanDifferences,
    terms: IndependentTerms,
    result: TestResult,
) -> TestResult:
    """If the smaller group's low variance decides the test, pool the variances of the skewed columns."""
    moments = differences.moments
    increments = compute_pooling_increments(moments)[terms.indices] / moments.within_squares[terms.indices]
    if not increments.any() or np.exp(terms.compute_welch(increments).log_pvalue) < max(1.5 * result.pvalue, 1e-9):
        return result
    skewness = _estimate_skewness(dataset, hypothesis, moments, group=1 - int(terms.sizes.argmin()))
    increments *= is_too_skewed(scale_skewness(skewness[terms.indices], terms.sizes), len(terms.indices))
    if not increments.any():
        return result
    return replace(result, significance=terms.compute_welch(increments)).add_notes(
        "The smaller group may have missed a long tail, so the variance is pooled in "
        f"{differences.format_terms(terms.indices[increments > 0])}."
    )


def _estimate_skewness(
    dataset: Dataset | None, hypothesis: MeanHypothesis, moments: ColumnMoments, group: int
) -> Array:
    if dataset is None or not dataset.has_rows or hypothesis.weights is not None:
        return estimate_gamma_skewness(moments, group)
    map_partition = partial(compute_higher_moments, columns=hypothesis.columns, by=hypothesis.by)
    higher = dataset.run(Reduction(hypothesis.input_columns, map_partition)).take(moments.terms)
    squares = np.where(higher.squares[group] > 0, higher.squares[group], np.inf)
    return higher.cubes[group] * np.sqrt(higher.sizes[group]) / squares**1.5
