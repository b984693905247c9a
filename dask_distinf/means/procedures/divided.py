"""Du and Zhao's divide-and-conquer tests: the standardized sum of the partitions' own statistics."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dask_distinf.engine.dataset import Dataset
from dask_distinf.engine.layout import LayoutCheck
from dask_distinf.engine.reduction import Reduction
from dask_distinf.errors import DataError
from dask_distinf.means.counts import find_violated_numbers
from dask_distinf.means.hypothesis import MeanHypothesis, TestResult
from dask_distinf.means.procedures.hotelling import IndependentTerms
from dask_distinf.means.procedures.quadratic import compute_quadratic_tail, normalize_rows
from dask_distinf.means.sample import Sample
from dask_distinf.summaries.blocks import Array, RowBlocks
from dask_distinf.summaries.classes import to_matrix
from dask_distinf.summaries.design import drop_reference_levels
from dask_distinf.summaries.moments import check_size
from dask_distinf.summaries.moments_request import MomentsRequest, compute_table_moments
from dask_distinf.summaries.row_counts import RowCounts
from dask_distinf.summaries.table import Table
from dask_distinf.summaries.terms import Term, get_indices


class _LocalStatistic(NamedTuple):
    """A partition's term of the statistic, and its variance. A partition with too few rows contributes none."""

    tally: RowCounts
    contributing_rows: int = 0
    value: float = 0.0
    variance: float = 0.0


def run_divided_test(method: str, dataset: Dataset, hypothesis: MeanHypothesis, check_layout: bool) -> TestResult:
    """Run "dc_hotelling" or "dc_spatial_sign"."""
    terms = hypothesis.read_terms(dataset)
    compute_local = _compute_local_hotelling if method == "dc_hotelling" else _compute_local_signs
    reduction = Reduction(
        hypothesis.columns,
        partial(compute_local, hypothesis.columns, terms),
        broadcast=(hypothesis.get_null_means(terms),),
    )
    check = LayoutCheck(f"method={method!r}", hypothesis.columns, "method='auto'", enabled=check_layout)
    total = check.run_reduction(dataset, reduction)
    hypothesis.validate_groups(total.tally, [None], np.array([total.tally.used]))
    min_rows = len(terms) + 5 if method == "dc_hotelling" else 2
    require_large_partitions(method, total.contributing_rows / total.tally.used, min_rows)
    return TestResult(method, compute_quadratic_tail(total.value, total.variance), tally=total.tally)


def require_large_partitions(method: str, contributing_fraction: float, min_rows: int) -> None:
    """Raise `DataError` if under half of the rows are in partitions of at least `min_rows`."""
    if contributing_fraction < 0.5:
        raise DataError(
            f"The {method} test needs partitions with at least {min_rows:,} rows each, but most rows are in smaller "
            "ones. Use method='auto' without a budget, or make fewer partitions with dask_distinf.deal."
        )


def _compute_local_hotelling(
    columns: tuple[str, ...], terms: Sequence[Term], table: Table, null: Array
) -> _LocalStatistic:
    moments = compute_table_moments(table, MomentsRequest(columns))
    n = moments.tally.used
    if n <= len(moments.terms) + 4:
        return _LocalStatistic(moments.tally)
    sample = Sample.from_moments(moments, null[get_indices(moments.terms, terms)])
    independent = IndependentTerms.from_sample(sample, sample.differences.select_terms().indices)
    if len(find_violated_numbers(sample.differences)) or len(independent.violated_indices):
        return _LocalStatistic(moments.tally, n, value=np.inf, variance=1.0)
    p = len(independent.indices)
    weight = n * (n - p - 4) / (2 * p * (n - 2)) if p else 0.0  # The row count over the statistic's variance.
    centered = independent.compute_hotelling().statistic * (n - p - 2) / (n - 1) - p
    return _LocalStatistic(moments.tally, n, value=weight * centered, variance=weight * n)


def _compute_local_signs(columns: tuple[str, ...], terms: Sequence[Term], table: Table, null: Array) -> _LocalStatistic:
    features = drop_reference_levels(terms, columns).candidates
    check_size(1, min(len(features), len(table)), ())
    rows = RowBlocks(table, features, columns, null[get_indices(features, terms)])
    signs = np.concatenate([np.zeros((0, len(features))), *(normalize_rows(to_matrix(block)) for block in rows)])
    if rows.used_count < 2:
        return _LocalStatistic(rows.row_counts)
    products = signs.T @ signs if len(features) < len(signs) else signs @ signs.T
    total = signs.sum(axis=0)
    nonzero_count = products.trace()
    return _LocalStatistic(
        rows.row_counts,
        rows.used_count,
        value=float(total @ total - nonzero_count),
        variance=2 * max(float(np.sum(products**2) - nonzero_count), 0.0),
    )
