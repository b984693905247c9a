"""Iterative refinement, for columns and targets whose information is in digits that `Moments` lose.

Cross-products resolve about 8 digits of a column. So an end time in epoch milliseconds looks like a duplicate of the
start time. Such a column is replaced by its residual on the others, which is computed from the rows, and the `Moments`
are taken again. This is the second pass of the CholeskyQR2 algorithm.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from dask_distinf.engine.dataset import Dataset
from dask_distinf.engine.reduction import Reduction
from dask_distinf.numerics.psd import factorize_psd, solve_psd
from dask_distinf.summaries.blocks import Array, RowBlocks
from dask_distinf.summaries.design import CONSTANT, Design
from dask_distinf.summaries.moments import Moments
from dask_distinf.summaries.moments_request import MomentsRequest, compute_table_moments
from dask_distinf.summaries.table import Table
from dask_distinf.summaries.terms import Term, get_indices

_EPSILON = float(np.finfo(float).eps)
# Above this variance inflation factor, the terms with less than `_MIN_UNEXPLAINED` of their variance are replaced.
_MAX_INFLATION = 1e5
_MIN_UNEXPLAINED = 1e-2
# The target is replaced if the residuals have less than this fraction of its variance.
_MIN_RESIDUAL_FRACTION = 1e-8
# A column with fewer significant digits is taken to be exact; one with more, to be rounded to its last digit.
_MIN_ROUNDED_DIGITS = 6
_DIGIT_SAMPLE_SIZE = 32


@dataclass(frozen=True, kw_only=True)
class Refinement:
    """Replaces each of `replaced` by its column of ``(x - center) @ slopes``, where x holds the values of `terms`."""

    terms: tuple[Term, ...]
    center: Array
    replaced: tuple[Term, ...]
    slopes: Array

    def apply(self, table: Table) -> Table:
        """Return `table` with the terms replaced. A row that lacks one of `terms` gets NaN."""
        values = np.full((len(self.replaced), len(table)), np.nan)
        for block in RowBlocks(table, self.terms, center=self.center):
            values[:, block.indices] = block.dot(self.slopes).T
        if np.isnan(values).all():
            return table
        columns: dict[str, Array] = {}
        for term, residuals in zip(self.replaced, values, strict=True):
            if term.position is None:
                columns[term.column] = residuals
            else:
                if term.column not in columns:
                    columns[term.column] = table.get_numbers(term.column).astype(float)
                columns[term.column][:, term.position] = residuals
        return table.with_columns(columns)

    def get_affine_map(self, terms: Sequence[Term], outputs: Sequence[Term]) -> tuple[Array, Array]:
        """Return A and a such that the refined values of `outputs` are ``x @ A + a``, for the original values x.

        Only the rows of A for `terms` are returned.
        """
        matrix = np.eye(len(self.terms))
        constants = np.zeros(len(self.terms))
        replaced = get_indices(self.replaced, self.terms)
        matrix[:, replaced] = self.slopes
        constants[replaced] = -self.center @ self.slopes
        columns = get_indices(outputs, self.terms)
        return matrix[np.ix_(get_indices(terms, self.terms), columns)], constants[columns]


class RefinedMoments(NamedTuple):
    """The `Moments` of the refined columns, and the design with the terms that they resolve."""

    refinement: Refinement
    moments: Moments
    design: Design
    rounding_variance: float  # Of the refined target's values.


def refine_moments(
    dataset: Dataset,
    request: MomentsRequest,
    moments: Moments,
    design: Design,
    *,
    target: Term | None,
    offset: str | None,
    centered: bool,
) -> RefinedMoments | None:
    """Return refined `Moments` from one more pass, or None if `moments` are precise enough.

    Parameters
    ----------
    dataset : Dataset
    request : MomentsRequest
        The request that gave `moments`.
    moments : Moments
    design : Design
        Its numeric terms that are excluded as redundant are tested again.
    target : Term, optional
        The target of least squares. If it is replaced, the `offset` is subtracted from it.
    offset : str, optional
    centered : bool
        Whether the model has an intercept.
    """
    retained = sorted(design.terms, key=lambda term: term.level is None)
    excluded = [
        term
        for term in design.candidates
        if term.level is None and design.exclusions.get(term.name, CONSTANT) != CONSTANT
    ]
    excluded.sort(key=lambda term: (len(term.column), term.column))
    responses = [] if target is None else [*([Term(offset)] if offset else []), target]
    terms = (*retained, *excluded, *responses)
    selected = moments.take(terms)
    products = _get_products(selected, centered)
    slopes = _plan_residuals(products, retained, len(excluded), len(responses))
    if not slopes:
        return None
    refinement = Refinement(
        terms=terms,
        center=selected.mean if centered else np.zeros(len(terms)),
        replaced=tuple(terms[j] for j in slopes),
        slopes=np.column_stack(list(slopes.values())),
    )
    refined, digit_counts = dataset.run(
        Reduction(request.input_columns, _summarize_refined, broadcast=(refinement, request), is_row_additive=True)
    )
    magnitudes = np.sqrt(selected.scatter.diagonal() / selected.n + selected.mean**2)
    digits = np.max(digit_counts, axis=0)
    with np.errstate(divide="ignore"):
        last_digits = np.where(digits < _MIN_ROUNDED_DIGITS, 0, 10 ** (np.floor(np.log10(magnitudes)) + 1 - digits))
    float_errors = 4 * _EPSILON * magnitudes
    excluded_indices = range(len(retained), len(retained) + len(excluded))
    noise = [np.sum((slopes[j] * np.maximum(last_digits, float_errors)) ** 2) for j in excluded_indices]
    resolved = _find_resolved(_get_products(refined.take([*retained, *excluded]), centered) / refined.n, noise)
    resolved_names = {excluded[j].name for j in resolved}
    exclusions = {name: exclusion for name, exclusion in design.exclusions.items() if name not in resolved_names}
    target_slopes = slopes.get(len(terms) - 1, 0) if responses else 0
    return RefinedMoments(
        refinement=refinement,
        moments=refined,
        design=replace(design, exclusions=exclusions),
        rounding_variance=float(np.sum((target_slopes * float_errors) ** 2)),
    )


def _get_products(moments: Moments, centered: bool) -> Array:
    return moments.scatter if centered else moments.scatter + moments.n * np.outer(moments.mean, moments.mean)


def _plan_residuals(
    products: Array, retained: list[Term], excluded_count: int, response_count: int
) -> dict[int, Array]:
    """Return the slopes of the residual of each term to replace, by its index in `products`."""
    count = len(retained)
    norms = np.sqrt(products.diagonal()[:count])
    factor = factorize_psd(products[:count, :count] / norms / norms[:, None], min_pivot=0.0) if count else None
    if factor is None:
        return {}
    # Row j of the inverse factor gives the residual of term j on the earlier terms, at unit norm.
    inverse = np.tril(lapack.dtrtri(factor, lower=True)[0])
    slopes = {}
    if np.einsum("ij,ij->j", inverse, inverse).max() > _MAX_INFLATION:
        for j in np.flatnonzero(factor.diagonal() ** 2 < _MIN_UNEXPLAINED).tolist():
            if retained[j].level is None:
                slopes[j] = np.pad(inverse[j] / inverse[j, j] * norms[j] / norms, (0, len(products) - count))

    def subtract_fit(combination: Array) -> Array:
        residual = combination.copy()
        residual[:count] = -inverse.T @ (inverse @ (products[:count] @ combination / norms)) / norms
        return residual

    for j in range(count, count + excluded_count):
        slopes[j] = subtract_fit(np.eye(1, len(products), j)[0])
    if response_count:
        response = np.zeros(len(products))
        response[-response_count:] = -1
        response[-1] = 1
        residual = subtract_fit(response)
        if slopes or residual @ products @ residual < _MIN_RESIDUAL_FRACTION * products[-1, -1]:
            slopes[len(products) - 1] = residual
    return slopes


def _find_resolved(covariance: Array, noise_variances: Sequence[float]) -> list[int]:
    """Return which of the last terms of `covariance` vary by more than their noise, given the earlier ones."""
    count = len(covariance) - len(noise_variances)
    cross = covariance[:count, count:]
    unexplained = covariance[count:, count:] - cross.T @ solve_psd(covariance[:count, :count], cross)
    resolved = []
    for j, noise_variance in enumerate(noise_variances):
        if unexplained[j, j] > max(noise_variance, 1e-10 * covariance[count + j, count + j]):
            resolved.append(j)
            unexplained = unexplained - np.outer(unexplained[j], unexplained[j] / unexplained[j, j])
    return resolved


def _summarize_refined(table: Table, refinement: Refinement, request: MomentsRequest) -> tuple[Moments, list[Array]]:
    """Return the refined `Moments`, and the number of significant digits in the first values of each term."""
    digit_counts = np.zeros(len(refinement.terms))
    rows = RowBlocks(table, refinement.terms)
    for block in rows:
        for j, values in zip(rows.order, block.dense[:, :_DIGIT_SAMPLE_SIZE], strict=False):
            digit_counts[j] = _count_digits(values)
        break
    return compute_table_moments(refinement.apply(table), request), [digit_counts]


def _count_digits(values: Array) -> int:
    """Return the greatest number of digits in the shortest decimal forms of `values`, in single precision if exact."""
    with np.errstate(over="ignore"):
        single = values.astype(np.float32)
    is_single = (single == values).all()
    mantissas = (
        np.format_float_scientific(value).partition("e")[0] for value in np.abs(single if is_single else values)
    )
    digit_count = max(len(mantissa) - 1 for mantissa in mantissas)
    return min(digit_count, 7) if is_single else digit_count
