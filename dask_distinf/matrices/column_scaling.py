"""The first round of a submatrix search: each column's center and scale, and the covariance of the columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dask_distinf.engine.dataset import Dataset
from dask_distinf.engine.reduction import Reduction
from dask_distinf.errors import DataError, format_names
from dask_distinf.matrices.top_rows import Cells
from dask_distinf.models.remote_gram import RemoteGram
from dask_distinf.numerics.gram import DenseGram, Gram
from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.column_moments import ColumnMoments
from dask_distinf.summaries.column_pass import compute_column_moments, compute_target_moments
from dask_distinf.summaries.design import choose_column_design, choose_design
from dask_distinf.summaries.moments_request import MomentsRequest
from dask_distinf.summaries.row_counts import NanPolicy, RowCounts
from dask_distinf.summaries.table import Table
from dask_distinf.summaries.terms import Term

# With more columns, one more round of O(p) numbers costs less than all their cross-products.
_MAX_NARROW_TERMS = 300


@dataclass(frozen=True)
class ColumnScaling:
    """The scaled cells, their column sums, and a function that multiplies a vector by their covariance matrix."""

    cells: Cells
    column_sums: Array
    multiply_covariance: Callable[[Array], Array]
    tally: RowCounts
    set_aside: dict[str, str]


def require_numeric_terms(terms: Sequence[Term], subject: str, advice: str) -> None:
    """Raise a `DataError` that starts with `subject` and ends with `advice` if a term is a level of a text column."""
    if text_columns := {term.column for term in terms if term.level is not None}:
        raise DataError(f"{subject} needs numeric columns, unlike {format_names(sorted(text_columns))}. {advice}")


def scale_by_sigma(dataset: Dataset, columns: tuple[str, ...], sigma: float, nan_policy: NanPolicy) -> ColumnScaling:
    """Divide independent cells by their known standard deviation `sigma`."""
    moments = dataset.run(Reduction(columns, partial(compute_column_moments, columns=columns), is_row_additive=True))
    _validate_terms(moments.terms, moments.tally, nan_policy)
    term_count = len(moments.terms)
    return ColumnScaling(
        cells=Cells(moments.terms, tuple(moments.tally.missing), np.zeros(term_count), np.full(term_count, 1 / sigma)),
        column_sums=moments.sizes @ moments.means / sigma,
        multiply_covariance=np.copy,
        tally=moments.tally,
        set_aside={},
    )


def standardize_columns(dataset: Dataset, columns: tuple[str, ...], nan_policy: NanPolicy) -> ColumnScaling:
    """Center each column and divide it by its standard deviation, and exclude constant and redundant columns."""
    gram: Gram
    if dataset.count_terms(columns) > _MAX_NARROW_TERMS:
        column_moments = dataset.run(Reduction(columns, _compute_fingerprinted_moments, broadcast=(columns,)))
        tally = column_moments.tally
        _validate_terms(column_moments.terms, tally, nan_policy)
        design = choose_column_design(column_moments)
        column_moments = column_moments.take(design.terms)
        mean = column_moments.mean
        norms = np.sqrt(column_moments.within_squares)
        gram = RemoteGram(dataset, design.terms, list(tally.missing), mean, norms)
    else:
        moments = dataset.compute_moments(MomentsRequest(columns))
        tally = moments.tally
        _validate_terms(moments.terms, tally, nan_policy)
        design = choose_design(moments, columns)
        moments = moments.take(design.terms)
        mean = moments.mean
        norms = np.sqrt(moments.scatter.diagonal())
        gram = DenseGram(moments.scatter / norms / norms[:, None])
    return ColumnScaling(
        cells=Cells(design.terms, tuple(tally.missing), mean, np.sqrt(tally.used - 1) / norms),
        column_sums=np.zeros(len(mean)),
        multiply_covariance=lambda vector: gram.multiply(vector[None])[0],
        tally=tally,
        set_aside=design.set_aside,
    )


def _validate_terms(terms: Sequence[Term], tally: RowCounts, nan_policy: NanPolicy) -> None:
    tally.enforce(nan_policy)
    require_numeric_terms(terms, "A submatrix", "Drop that column, or make it the row_key.")


def _compute_fingerprinted_moments(table: Table, columns: tuple[str, ...]) -> ColumnMoments:
    """Return the column moments with the fingerprints that detect duplicates, which need a target: here, zeros."""
    target = max(columns, key=len) + "_"
    return compute_target_moments(table.with_columns({target: np.zeros(len(table))}), columns, target)
