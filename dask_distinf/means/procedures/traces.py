"""Chen and Qin's exact numerator, with a bound on its variance from traces within partitions."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from dask_distinf.engine.dataset import Dataset
from dask_distinf.engine.reduction import Reduction
from dask_distinf.means.counts import find_violated_numbers
from dask_distinf.means.hypothesis import MeanDifferences, MeanHypothesis, Significance, TestResult
from dask_distinf.means.null_means import compute_null_group_means
from dask_distinf.means.procedures.divided import require_large_partitions
from dask_distinf.means.procedures.quadratic import compute_quadratic_tail
from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.classes import iterate_class_matrices
from dask_distinf.summaries.column_moments import ColumnMoments
from dask_distinf.summaries.column_pass import compute_column_moments
from dask_distinf.summaries.design import drop_reference_levels
from dask_distinf.summaries.table import Table
from dask_distinf.summaries.terms import Label, Term, get_indices

_RUN_LENGTH = 128  # The number of rows whose inner products are taken together.


def sum_local_traces(
    hypothesis: MeanHypothesis,
    terms: Sequence[Term],
    labels: Sequence[Label | None],
    table: Table,
    centers: Array,
    scales: Array | float = 1.0,
    offset: float = 0.0,
) -> Array:
    """Return for each group: the sum of squares, the contributing rows, and those times estimates of tr S^2 and tr S^3.

    S is the second moment about the group's center, after multiplying by `scales`. Its traces come from the inner
    products of different rows of one run, plus `offset`. Traces of powers are convex, so if runs differ, as on sorted
    rows, their weighted average is an upper bound.
    """
    sums = np.zeros((len(labels), 4))
    for group, block in iterate_class_matrices(table, hypothesis.columns, hypothesis.by, terms, labels, centers):
        for rows in np.array_split(block * scales, -(-len(block) // _RUN_LENGTH)):
            n = len(rows)
            products = rows @ rows.T
            sums[group, 0] += products.trace()
            if n > 2:
                products += offset
                np.fill_diagonal(products, 0)
                cubes = np.sum((products @ products) * products)
                sums[group, 1:] += n, np.sum(products**2) / (n - 1), cubes / ((n - 1) * (n - 2))
    return sums


def compute_bounded_tail(
    method: str, value: float, sizes: Array, traces: Array, noise_variances: Array | None = None
) -> Significance:
    """Test a centered squared length, given the total of `sum_local_traces` and the variances of independent noise."""
    _, contributing_rows, squares, cubes = traces.T
    require_large_partitions(method, (contributing_rows / sizes).min(), min_rows=3)
    noise = np.zeros(0) if noise_variances is None else noise_variances
    square_norm = np.sqrt(squares / contributing_rows / (sizes * (sizes - 1))).sum() + np.linalg.norm(noise)
    cube_norm = (np.cbrt(cubes.clip(0) / contributing_rows) / sizes).sum() + np.cbrt(np.sum(noise**3))
    return compute_quadratic_tail(value, 2 * square_norm**2, 8 * cube_norm**3)


def _sum_moments_and_traces(
    hypothesis: MeanHypothesis, terms: Sequence[Term], table: Table, null: Array
) -> tuple[ColumnMoments, Array]:
    moments = compute_column_moments(table, hypothesis.columns)
    return moments, sum_local_traces(hypothesis, terms, [None], table, null[None])


def run_traces_test(dataset: Dataset, hypothesis: MeanHypothesis) -> TestResult:
    """Run the test. Two groups need an earlier pass for their common center."""
    moments = None if hypothesis.by is None else hypothesis.compute_column_moments(dataset)
    terms = hypothesis.read_terms(dataset) if moments is None else moments.terms
    null = hypothesis.get_null_means(terms)
    features = drop_reference_levels(terms, hypothesis.columns).candidates
    indices = get_indices(features, terms)
    if moments is None:
        map_both = partial(_sum_moments_and_traces, hypothesis, features)
        moments, traces = dataset.run(Reduction(hypothesis.input_columns, map_both, broadcast=(null[indices],)))
        hypothesis.validate_groups(moments.tally, moments.labels, moments.sizes)
    else:
        offset = moments.squares[:, indices].sum() / moments.sizes.sum() ** 2  # What centering takes from a product.
        centers = compute_null_group_means(moments.means, moments.sizes, null)[:, indices]
        map_traces = partial(sum_local_traces, hypothesis, features, moments.labels)
        traces = dataset.run(Reduction(hypothesis.input_columns, map_traces, broadcast=(centers, 1.0, offset)))
    differences = MeanDifferences.from_moments(moments, null)
    values = differences.values[indices]
    centered = values @ values - (moments.variances[:, indices].sum(axis=1) / moments.sizes).sum()
    significance = compute_bounded_tail("traces", centered, moments.sizes, traces)
    rejection = differences.reject_with_certainty("traces", find_violated_numbers(differences))
    return rejection or TestResult("traces", significance, moments, differences.select_terms().exclusions)
