"""Tests of means from the cluster-robust covariance."""

from dataclasses import replace

import numpy as np

from dask_distinf.errors import DataError
from dask_distinf.means.clusters.permutation import can_permute, run_permutation_test
from dask_distinf.means.clusters.sums import ClusterSums, estimate_cluster_errors
from dask_distinf.means.counts import find_violated_numbers, get_null_proportions, is_binary, is_rare_binary
from dask_distinf.means.hypothesis import CONTRASTS, MeanDifferences, MeanHypothesis, Significance, TestResult
from dask_distinf.means.procedures.hotelling import IndependentTerms, compute_hotelling_log_pvalue
from dask_distinf.means.procedures.max_sum import combine_feature_tests, to_correlation
from dask_distinf.means.procedures.quadratic import normalize_rows
from dask_distinf.means.sample import Sample
from dask_distinf.means.skewness import compute_variance_slopes, describe_skewness
from dask_distinf.means.table import (
    build_feature_table,
    compute_welch_errors,
    run_feature_tests,
    widen_clustered_proportions,
)
from dask_distinf.summaries.blocks import Array


def run_default_cluster_test(hypothesis: MeanHypothesis, sample: Sample, sums: ClusterSums) -> TestResult:
    """Run the permutation test if a group has few clusters of its own, and otherwise the max-sum test."""
    differences = sample.differences
    tested = differences.select_terms("none")
    if sample.scatters.size:
        tested = differences.drop_duplicates(tested, products=sample.take_scatters(tested.indices).sum(axis=0))
    rows = sums.collect_rows()
    if rows is not None and can_permute(rows):
        result = run_permutation_test(hypothesis, sample, rows, tested)
        count = np.count_nonzero(rows.fractions, axis=0).min()
        return _add_cluster_note(result, hypothesis, sums).add_reason(
            f"the smaller group has {count:,} of the clusters"
        )
    errors, skewness = estimate_cluster_errors(sums, hypothesis.cluster)
    tests = run_feature_tests(differences, errors, variance_slopes=compute_variance_slopes(skewness, errors.variances))
    proportion_mask = is_binary(differences) & (len(sample.moments.labels) == 1)
    # A proportion of zero or one is no evidence beyond that of as many trials as there are clusters.
    for j in np.flatnonzero(proportion_mask & differences.constant_mask):
        log_pvalue = min(np.log(2) + sums.cluster_count * np.log1p(-abs(differences.values[j])), 0)
        tests.log_pvalues[j] = tests.conservative_log_pvalues[j] = log_pvalue
    if sums.sandwich is None:
        assert rows is not None
        scores = np.einsum("g,cgj->jc", CONTRASTS[len(sample.moments.labels)], rows.scores[..., tested.indices])
        unit_scores = normalize_rows(scores)
        correlation = unit_scores.T @ unit_scores
    else:
        assert sums.sandwich.meat is not None
        correlation = to_correlation(sums.sandwich.meat[np.ix_(tested.indices, tested.indices)])
    significance = combine_feature_tests(
        tests.conservative_log_pvalues[tested.indices], correlation, df=sums.cluster_count - len(sample.moments.labels)
    )
    result = differences.reject_with_certainty("max_sum", find_violated_numbers(differences)) or TestResult(
        "max_sum",
        significance,
        sample.moments,
        tested.exclusions,
        notes=tuple(describe_skewness(sample.moments.terms, skewness, "clusters")),
    )
    table = build_feature_table(differences, tests, hypothesis.confidence_level)
    if len(indices := np.flatnonzero(proportion_mask)):
        table = widen_clustered_proportions(table, indices, sums.cluster_count, hypothesis.confidence_level)
    result = _add_cluster_note(replace(result, errors=errors, table=table), hypothesis, sums)
    return result.add_reason(f"the rows are in {sums.cluster_count:,} clusters")


def run_cluster_wald_test(hypothesis: MeanHypothesis, sample: Sample, sums: ClusterSums) -> TestResult:
    """Run the Wald test, which equals Hotelling's test of the clusters' means if the clusters have equal sizes."""
    differences = sample.differences
    errors, _ = estimate_cluster_errors(sums, hypothesis.cluster)
    df = float(errors.df.min())
    tested = differences.select_terms("frequent")
    if sums.sandwich is None or df < len(tested.indices):
        raise DataError(
            f"method='clustered' cannot invert the covariance of {len(tested.indices):,} features from "
            f"{sums.cluster_count:,} clusters of {hypothesis.cluster!r}. Use method='auto'."
        )
    terms = IndependentTerms.from_sample(sample, tested.indices)
    violated = np.append(find_violated_numbers(differences), terms.violated_indices)
    if rejection := differences.reject_with_certainty("clustered", violated):
        return rejection
    indices = np.union1d(terms.indices, tested.indices[differences.constant_mask[tested.indices]])
    assert sums.sandwich.meat is not None
    statistic = _compute_wald_statistic(differences, sums.sandwich.meat, indices)
    log_pvalue = compute_hotelling_log_pvalue(statistic, len(indices), df) if len(indices) else 0.0
    significance = Significance(statistic, log_pvalue, df=(len(indices), df - len(indices) + 1))
    result = TestResult("clustered", significance, sample.moments, tested.exclusions | terms.exclusions, errors=errors)
    return _add_cluster_note(result, hypothesis, sums)


def _compute_wald_statistic(differences: MeanDifferences, covariance: Array, indices: Array) -> float:
    """A group without a rare level has no estimated variance there, so it gets the variance under the null."""
    row_variances = compute_welch_errors(differences.moments).variances
    proportions = get_null_proportions(differences)
    null_variances = proportions * (1 - proportions) * differences.variance_factor
    increments = np.where(is_rare_binary(differences) | differences.constant_mask, null_variances - row_variances, 0)
    increments = increments.clip(0)
    scales = 1 / np.sqrt((row_variances + increments)[indices])
    scaled_covariance = (covariance + np.diag(increments))[np.ix_(indices, indices)] * scales * scales[:, None]
    values = differences.values[indices] * scales
    return float(values @ np.linalg.solve(scaled_covariance + 1e-12 * np.eye(len(indices)), values))


def _add_cluster_note(result: TestResult, hypothesis: MeanHypothesis, sums: ClusterSums) -> TestResult:
    return result.add_notes(
        f"Rows may be dependent within each of the {sums.cluster_count:,} clusters of {hypothesis.cluster!r}, but not "
        "across them."
    )
