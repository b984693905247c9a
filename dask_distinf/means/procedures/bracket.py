"""Hotelling's exact test from rounds of O(p) numbers, on any layout.

The statistic is a multiple of Q = b' W^-1 b, for the differences b and the scatter W, which is the sum of the
partitions' W_k about the global means. Any trial solution x with residual r = b - W x brackets it:

    2 b'x - x'W x  <=  Q  <=  2 b'x - x'W x + 1 / sum(1 / (r' W_k^-1 r))

since 1 / (r' W^-1 r) is a minimum of a sum over partitions, which is at least the sum of their minima. Rounds
alternate: partitions solve with their own W_k for the bound and a new direction, and then multiply it by W_k.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from dask_distinf.engine.dataset import Dataset
from dask_distinf.engine.reduction import Reduction
from dask_distinf.errors import DataError
from dask_distinf.means.hypothesis import MeanHypothesis, Significance, TestResult
from dask_distinf.means.procedures.hotelling import compute_hotelling_log_pvalue
from dask_distinf.numerics.collinearity import find_dependent_columns
from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.classes import iterate_class_matrices
from dask_distinf.summaries.design import DEPENDENT
from dask_distinf.summaries.moments import check_size
from dask_distinf.summaries.table import Table
from dask_distinf.summaries.terms import Label, Term

_RIDGE = 1e-10  # Relative to the diagonal of W, and divided in proportion to rows, so that every W_k has an inverse.
_RELATIVE_TOLERANCE = 1e-6
_MAX_STEPS = 50
_MAX_NULL_VECTORS = 32


@dataclass(frozen=True)
class _NullSpace:
    """The terms that are dependent in one partition, and for each a null vector of W_k. Adding keeps the smaller."""

    indices: Array
    vectors: Array

    def __add__(self, other: _NullSpace) -> _NullSpace:
        return other if len(other.indices) < len(self.indices) else self


class _Scaling(NamedTuple):
    """What the partitions need to center their rows, and to give W a diagonal of ones."""

    means: Array
    scales: Array
    row_count: float


class _LocalSolution(NamedTuple):
    """A partition's terms of the upper bound and of the next direction."""

    inverse_bound: float
    direction: Array
    null_space: _NullSpace | None


type _BlockReader = Callable[[Table, _Scaling], Iterator[Array]]


def _iterate_scaled_blocks(
    hypothesis: MeanHypothesis, terms: Sequence[Term], labels: Sequence[Label | None], table: Table, scaling: _Scaling
) -> Iterator[Array]:
    for _, rows in iterate_class_matrices(table, hypothesis.columns, hypothesis.by, terms, labels, scaling.means):
        yield rows * scaling.scales


def _multiply_locally(read_blocks: _BlockReader, table: Table, scaling: _Scaling, vectors: Array) -> Array:
    return sum((rows.T @ (rows @ vectors) for rows in read_blocks(table, scaling)), np.zeros_like(vectors))


def _solve_locally(
    read_blocks: _BlockReader, table: Table, scaling: _Scaling, residual: Array, is_first_step: bool
) -> _LocalSolution | None:
    scatter = np.zeros((len(residual), len(residual)))
    row_count = 0
    for rows in read_blocks(table, scaling):
        scatter += rows.T @ rows
        row_count += len(rows)
    if not row_count:
        return None
    ridge = max(_RIDGE * row_count / scaling.row_count, 1e-14 * scatter.trace())
    solution = cho_solve(cho_factor(scatter + ridge * np.eye(len(residual))), residual)
    inverse_bound = 1 / float(residual @ solution)
    has_small_null_space = is_first_step and row_count + _MAX_NULL_VECTORS > len(residual)
    null_space = _find_null_space(scatter) if has_small_null_space else None
    return _LocalSolution(inverse_bound, solution * inverse_bound**2, null_space)


def _find_null_space(scatter: Array) -> _NullSpace | None:
    is_dependent = find_dependent_columns(scatter / max(scatter.diagonal().max(), 1e-300))
    if is_dependent.sum() > _MAX_NULL_VECTORS:
        return None
    vectors = np.eye(len(scatter))[:, is_dependent]
    independent_rows = scatter[~is_dependent]
    vectors[~is_dependent] = -np.linalg.solve(independent_rows[:, ~is_dependent], independent_rows[:, is_dependent])
    return _NullSpace(np.flatnonzero(is_dependent), vectors / np.linalg.norm(vectors, axis=0))


class _Bracket:
    """The client's state: `lower` <= Q <= `upper` for b = `target`, from the best x in the directions so far."""

    def __init__(self, target: Array, solve: Callable[..., Any], multiply: Callable[[Array], Array]) -> None:
        self._target = self._residual = target
        self._basis = self._images = np.zeros((len(target), 0))
        self._solve = solve
        self._multiply = multiply
        self.lower = 0.0
        self.upper = np.inf if target.any() else 0.0
        self.dependent_indices = np.zeros(0, dtype=np.intp)

    def iterate_rounds(self) -> Iterator[None]:
        """Tighten the two bounds alternately, and yield before each round."""
        for step in range(_MAX_STEPS):
            yield
            inverse_bound, direction, null_space = self._solve(self._residual, step == 0)
            if null_space is not None and len(null_space.indices):
                products = null_space.vectors.T @ self._multiply(null_space.vectors)
                self.dependent_indices = null_space.indices[find_dependent_columns(products)]
            self.upper = min(self.upper, self.lower + 1 / inverse_bound)
            yield
            if not (directions := self._find_new_directions(direction)).size:
                return
            self._basis = np.column_stack([self._basis, directions])
            self._images = np.column_stack([self._images, self._multiply(directions) + _RIDGE * directions])
            weights = np.linalg.solve(self._basis.T @ self._images, self._basis.T @ self._target)
            self.lower = float(self._target @ self._basis @ weights)
            self._residual = self._target - self._images @ weights
            self.upper = max(min(self.upper, self.lower + self._residual @ self._residual / _RIDGE), self.lower)

    def _find_new_directions(self, direction: Array) -> Array:
        """Return orthonormal directions outside the basis. If partitions are too small to help, add the residual."""
        is_loose = self.upper > 100 * (self.lower + self._residual @ self._residual)
        directions = np.column_stack([direction, self._residual] if is_loose else [direction])
        directions = directions / np.linalg.norm(directions, axis=0)
        for _ in range(2):
            directions = directions - self._basis @ (self._basis.T @ directions)
        directions, singular_values, _ = np.linalg.svd(directions, full_matrices=False)
        return directions[:, singular_values > 1e-9]


def run_bracketed_test(dataset: Dataset, hypothesis: MeanHypothesis, significance: float | None) -> TestResult:
    """Iterate until the bracket is tight, or decides a test at `significance`, and return the larger p-value."""
    moments = hypothesis.compute_column_moments(dataset)
    differences = hypothesis.compute_differences(moments)
    indices, exclusions = differences.select_terms()
    if rejection := differences.reject_with_certainty("bracketed", differences.violated_constants):
        return rejection
    if not len(indices):
        return TestResult("bracketed", Significance(0.0, 0.0), moments, exclusions)
    if (df := moments.sizes.sum() - len(moments.labels)) < len(indices):
        raise DataError(f"{moments.n:,} rows are too few to bracket {len(indices):,} features. Use method='auto'.")
    check_size(1, len(indices), ())
    scaling = _Scaling(moments.means[:, indices], 1 / np.sqrt(moments.within_squares[indices]), moments.sizes.sum())
    read_blocks = partial(_iterate_scaled_blocks, hypothesis, [moments.terms[j] for j in indices], moments.labels)

    def run_round(function: Callable[..., Any], *vectors: Any) -> Any:
        map_partition = partial(function, read_blocks)
        return dataset.run(Reduction(hypothesis.input_columns, map_partition, broadcast=(scaling, *vectors)))

    bracket = _Bracket(
        differences.values[indices] * scaling.scales * np.sqrt(df / differences.variance_factor),
        solve=partial(run_round, _solve_locally),
        multiply=partial(run_round, _multiply_locally),
    )

    def compute_log_pvalues() -> list[float]:
        rank = len(indices) - len(bracket.dependent_indices)
        return [compute_hotelling_log_pvalue(statistic, rank, df) for statistic in (bracket.upper, bracket.lower)]

    for _ in bracket.iterate_rounds():
        min_pvalue, max_pvalue = np.exp(compute_log_pvalues())
        is_decided = significance is not None and not min_pvalue < significance <= max_pvalue
        if is_decided or bracket.upper - bracket.lower <= _RELATIVE_TOLERANCE * bracket.lower:
            break
    exclusions |= {moments.terms[j].name: DEPENDENT.reason for j in indices[bracket.dependent_indices]}
    rank = len(indices) - len(bracket.dependent_indices)
    min_log_pvalue, log_pvalue = compute_log_pvalues()
    note = f"The exact p-value lies between {np.exp(min_log_pvalue):.4g} and the reported {np.exp(log_pvalue):.4g}."
    result = Significance(bracket.lower, log_pvalue, df=(rank, df - rank + 1))
    return TestResult("bracketed", result, moments, exclusions, (note,))
