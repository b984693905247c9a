"""Tests for high dimensions on the squared length of the mean, computed exactly from p x p cross-products."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr

from dask_distinf.engine.dataset import Dataset
from dask_distinf.engine.reduction import Reduction
from dask_distinf.errors import DataError
from dask_distinf.means.counts import find_violated_numbers, get_null_proportions, is_binary
from dask_distinf.means.hypothesis import MeanDifferences, MeanHypothesis, Significance, TestResult
from dask_distinf.means.sample import Sample
from dask_distinf.numerics.tails import log_chi2_sf
from dask_distinf.summaries.blocks import Array, RowBlocks
from dask_distinf.summaries.classes import iterate_class_matrices, to_matrix
from dask_distinf.summaries.moments import check_size
from dask_distinf.summaries.table import Table
from dask_distinf.summaries.terms import Label, Term

_MIN_GROUP_SIZE = 4


class _QuadraticForm(NamedTuple):
    """A statistic less its null mean, and its second and third null cumulants."""

    value: float
    variance: float
    third_cumulant: float = 0.0


def compute_quadratic_tail(value: float, variance: float, third_cumulant: float = 0.0) -> Significance:
    """Return the z-score of a centered statistic, and its tail under the chi-squared with the same cumulants."""
    if variance <= 0:
        return Significance(np.inf, -np.inf) if value > 0 else Significance(0.0, 0.0)
    z = float(value / np.sqrt(variance))
    skewness = third_cumulant / variance**1.5
    if skewness < 1e-3:
        return Significance(z, float(log_ndtr(-z)))
    df = max(float(8 / skewness**2), 1.0)
    return Significance(z, log_chi2_sf(df + z * np.sqrt(2 * df), df), df=(df,))


def compute_null_variances(differences: MeanDifferences, indices: Array) -> tuple[Array, Array]:
    """Return the variances that standardize the terms at `indices`, and the mask of those estimated term by term.

    They are taken about the null mean, so that no sign flip or exchange of groups changes them. The mean and the
    variance of one skewed sample are still correlated. If that shows across columns of one scale, those are pooled.
    """
    moments = differences.moments
    binary_mask = is_binary(differences)[indices]
    proportions = get_null_proportions(differences)[indices]
    squares = moments.within_squares[indices]
    values = differences.values[indices]
    numeric_variances = (squares + values**2 / differences.variance_factor) / moments.sizes.sum()
    variances = np.where(binary_mask, proportions * (1 - proportions), numeric_variances)
    is_estimated = ~binary_mask & (squares > 0)
    if len(moments.labels) > 1 or is_estimated.sum() < 10:
        return variances, is_estimated
    log_squares = np.log(np.where(is_estimated, squares, 1))
    distances = np.abs(log_squares - np.median(log_squares[is_estimated]))
    is_similar = is_estimated & (distances < 12 * np.median(distances[is_estimated]))
    errors = np.array([log_squares[is_similar], values[is_similar] / np.sqrt(variances[is_similar])])
    if (
        is_similar.sum() >= 10
        and errors.std(axis=1).all()
        and abs(np.corrcoef(errors)[0, 1]) > max(0.4, 3 / is_similar.sum() ** 0.5)
    ):
        return np.where(is_similar, variances[is_similar].mean(), variances), is_estimated & ~is_similar
    return variances, is_estimated


def normalize_rows(rows: Array) -> Array:
    """Return each row divided by its length. A row of zeros is unchanged."""
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return rows / np.where(lengths > 0, lengths, 1)[:, None]


def _require_group_sizes(method: str, sizes: Array) -> None:
    if sizes.min() < _MIN_GROUP_SIZE:
        raise DataError(
            f"The {method} test needs at least {_MIN_GROUP_SIZE} rows in each group, and has {sizes.min():.0f}."
        )


def estimate_square_trace(covariance: Array, df: float) -> float:
    """Return an estimate of the trace of the squared covariance that is unbiased for Gaussian rows."""
    return df**2 / ((df + 2) * (df - 1)) * (np.sum(covariance**2) - covariance.trace() ** 2 / df)


def estimate_cube_trace(covariance: Array, df: float) -> float:
    """Return an estimate of the trace of the cubed covariance that is unbiased for Gaussian rows."""
    trace = covariance.trace()
    cube_trace = np.sum((covariance @ covariance) * covariance)
    factor = df**4 / ((df - 1) * (df - 2) * (df + 2) * (df + 4))
    return factor * (cube_trace - 3 * np.sum(covariance**2) * trace / df + 2 * trace**3 / df**2)


def _compute_u_square_trace(n: float, *, pair_sum: float, square_sum: float, path_sum: float) -> float:
    """Return the U-statistic for the trace of the squared covariance.

    With g the inner products of different rows, the sums are of g, of g squared, and of the squared row totals of g.
    """
    pair_count, triple_count, quadruple_count = np.cumprod(n - np.arange(4))[1:]
    return (
        square_sum / pair_count
        - 2 * (path_sum - square_sum) / triple_count
        + (pair_sum**2 - 4 * path_sum + 2 * square_sum) / quadruple_count
    )


def run_quadratic_test(method: str, dataset: Dataset, hypothesis: MeanHypothesis, sample: Sample) -> TestResult:
    """Run "bai_saranadasa", "srivastava_du", "diagonal" or "chen_qin". Only the last needs another pass."""
    differences = sample.differences
    moments = sample.moments
    violated = differences.violated_constants if method == "srivastava_du" else find_violated_numbers(differences)
    if rejection := differences.reject_with_certainty(method, violated):
        return rejection
    _require_group_sizes(method, moments.sizes)
    tested = differences.select_terms("unique" if method == "diagonal" else "first")
    indices, exclusions = differences.drop_duplicates(tested, products=sample.take_scatters(tested.indices).sum(axis=0))
    scatters = sample.take_scatters(indices)
    values = differences.values[indices]
    if not len(indices):
        form = _QuadraticForm(0.0, 0.0)
    elif method == "chen_qin":
        map_partition = partial(_sum_fourth_powers, hypothesis, [moments.terms[j] for j in indices], moments.labels)
        reduction = Reduction(hypothesis.input_columns, map_partition, broadcast=(moments.means[:, indices],))
        form = _compute_chen_qin(values, scatters, moments.sizes, fourth_powers=dataset.run(reduction))
    elif method == "diagonal":
        scales = 1 / np.sqrt(compute_null_variances(differences, indices)[0])
        form = _compute_diagonal(values * scales, scatters * scales * scales[:, None], moments.sizes)
    else:
        df = moments.sizes.sum() - len(moments.sizes)
        compute_form = _compute_bai_saranadasa if method == "bai_saranadasa" else _compute_srivastava_du
        form = compute_form(values / np.sqrt(differences.variance_factor), scatters.sum(axis=0) / df, df)
    return TestResult(method, compute_quadratic_tail(*form), moments, exclusions)


def _compute_bai_saranadasa(values: Array, covariance: Array, df: float) -> _QuadraticForm:
    variance = 2 * (df + 1) / df * estimate_square_trace(covariance, df)
    return _QuadraticForm(values @ values - covariance.trace(), variance)


def _compute_srivastava_du(values: Array, covariance: Array, df: float) -> _QuadraticForm:
    p = len(values)
    scales = 1 / np.sqrt(covariance.diagonal())
    square_trace = np.sum((covariance * scales * scales[:, None]) ** 2)
    variance = 2 * (square_trace - p * p / df) * (1 + square_trace / p**1.5)
    return _QuadraticForm(np.sum((values * scales) ** 2) - df * p / (df - 2), variance)


def _compute_unpooled(values: Array, covariances: Array, sizes: Array, square_traces: list[float]) -> _QuadraticForm:
    """Return the squared length of `values`, whose covariance is the sum of the groups' `covariances`."""
    between_variance = 4 * np.sum(covariances[0] * covariances[1]) if len(covariances) == 2 else 0
    variance = 2 * (sizes / (sizes - 1)) @ np.array(square_traces) + between_variance
    return _QuadraticForm(values @ values - np.einsum("gjj->", covariances), variance)


def _compute_diagonal(values: Array, scatters: Array, sizes: Array) -> _QuadraticForm:
    covariances = scatters / (sizes * (sizes - 1))[:, None, None]
    form = _compute_unpooled(
        values, covariances, sizes, [*map(estimate_square_trace, covariances, sizes - 1, strict=True)]
    )
    cube_traces = [*map(estimate_cube_trace, covariances, sizes - 1, strict=True)]
    return form._replace(third_cumulant=8 * np.cbrt(cube_traces).clip(0).sum() ** 3)


def _compute_chen_qin(values: Array, scatters: Array, sizes: Array, fourth_powers: Array) -> _QuadraticForm:
    square_traces = [
        _compute_u_square_trace(n, pair_sum=-scatter.trace(), square_sum=np.sum(scatter**2) - fourth, path_sum=fourth)
        / n**2
        for n, scatter, fourth in zip(sizes, scatters, fourth_powers, strict=True)
    ]
    return _compute_unpooled(values, scatters / (sizes * (sizes - 1))[:, None, None], sizes, square_traces)


def _sum_fourth_powers(
    hypothesis: MeanHypothesis, terms: Sequence[Term], labels: Sequence[Label | None], table: Table, means: Array
) -> Array:
    sums = np.zeros(len(labels))
    for group, rows in iterate_class_matrices(table, hypothesis.columns, hypothesis.by, terms, labels, means):
        sums[group] += np.sum(np.einsum("ij,ij->i", rows, rows) ** 2)
    return sums


def _sum_signs(columns: Sequence[str], terms: Sequence[Term], table: Table, null: Array) -> tuple[Array, Array]:
    total = np.zeros(len(terms))
    products = np.zeros((len(terms), len(terms)))
    for block in RowBlocks(table, terms, columns, null):
        signs = normalize_rows(to_matrix(block))
        total += signs.sum(axis=0)
        products += signs.T @ signs
    return total, products


def run_spatial_sign_test(dataset: Dataset, hypothesis: MeanHypothesis) -> TestResult:
    """Run Chen and Qin's test on the directions of the rows from the null mean."""
    moments = hypothesis.compute_column_moments(dataset)
    differences = hypothesis.compute_differences(moments)
    indices, exclusions = differences.select_terms()
    if rejection := differences.reject_with_certainty("spatial_sign", find_violated_numbers(differences)):
        return rejection
    _require_group_sizes("spatial_sign", moments.sizes)
    check_size(1, len(indices), ())
    map_partition = partial(_sum_signs, hypothesis.columns, [moments.terms[j] for j in indices])
    reduction = Reduction(hypothesis.input_columns, map_partition, broadcast=(differences.null[indices],))
    total, products = dataset.run(reduction)
    n = moments.sizes[0]
    nonzero_count = products.trace()
    pair_sum = total @ total - nonzero_count
    square_trace = _compute_u_square_trace(
        n,
        pair_sum=pair_sum,
        square_sum=np.sum(products**2) - nonzero_count,
        path_sum=total @ products @ total - 2 * total @ total + nonzero_count,
    )
    significance = compute_quadratic_tail(pair_sum, 2 * n * (n - 1) * square_trace)
    result = TestResult("spatial_sign", significance, moments, exclusions)
    if square_trace <= 0 < pair_sum:  # All rows have one direction, which is as likely as that many equal coin flips.
        return replace(result, significance=Significance(np.inf, (1 - nonzero_count) * np.log(2)))
    return result
