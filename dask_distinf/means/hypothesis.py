"""The hypothesis of a mean test, the observed differences from it, and what a test procedure returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dask_distinf.engine.dataset import Dataset
from dask_distinf.engine.reduction import Reduction
from dask_distinf.errors import DataError, EmptyGroupError, format_names
from dask_distinf.means.null_means import has_levels, resolve_null_means
from dask_distinf.models.predictor import WeightType
from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.column_moments import ColumnMoments
from dask_distinf.summaries.column_pass import compute_column_moments
from dask_distinf.summaries.design import Design, drop_reference_levels, find_exclusions, is_constant
from dask_distinf.summaries.row_counts import NanPolicy, RowCounts
from dask_distinf.summaries.table import Table
from dask_distinf.summaries.terms import Label, Term

# By the number of groups, the coefficients of the group means in the estimate.
CONTRASTS = {1: np.array([1.0]), 2: np.array([-1.0, 1.0])}


class Significance(NamedTuple):
    """A test statistic, its log p-value, and the degrees of freedom of its null distribution."""

    statistic: float
    log_pvalue: float
    df: tuple[float, ...] = ()


class ErrorVariances(NamedTuple):
    """The variance of each term's estimate, and its degrees of freedom."""

    variances: Array
    df: Array


@dataclass(frozen=True)
class TestResult:
    """What a test procedure returns.

    Parameters
    ----------
    method : str
    significance : Significance
    moments : ColumnMoments, optional
        Set if the procedure computed each term's mean and variance.
    exclusions : dict
        By name, the reason why a term is not in the statistic.
    notes : tuple of str
    errors : ErrorVariances, optional
        Set if they differ from those that `moments` imply.
    table : DataFrame, optional
        The table of features, if `moments` and `errors` do not determine it.
    min_pvalue : float
        A lower bound on the p-value that any values in these rows could have given.
    tally, groups
        Needed only without `moments`.
    """

    method: str
    significance: Significance
    moments: ColumnMoments | None = None
    exclusions: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    errors: ErrorVariances | None = None
    table: pd.DataFrame | None = None
    min_pvalue: float = 0.0
    tally: RowCounts = field(default_factory=RowCounts)
    groups: tuple[Label | None, ...] = (None,)

    @property
    def pvalue(self) -> float:
        return math.exp(self.significance.log_pvalue)

    def add_notes(self, *notes: str) -> TestResult:
        return replace(self, notes=(*self.notes, *notes))

    def add_reason(self, reason: str) -> TestResult:
        """Return the result with a first note that says why its method was chosen."""
        return replace(self, notes=(f"The method {self.method!r} was chosen because {reason}.", *self.notes))


@dataclass(frozen=True, kw_only=True)
class MeanHypothesis:
    """The mean of `columns` is `mu0`; with `by`, the second group's mean less the first's is `mu0`.

    The other fields are the options of `mean_test`. `reports_missing` is False once an earlier pass has applied
    `nan_policy`.
    """

    columns: tuple[str, ...]
    by: str | None = None
    mu0: Any = 0.0
    weights: str | None = None
    weight_type: WeightType = "frequency"
    cluster: str | None = None
    confidence_level: float = 0.95
    nan_policy: NanPolicy = "omit"
    seed: int = 0
    reports_missing: bool = True

    @property
    def input_columns(self) -> tuple[str, ...]:
        """The columns that a row must have."""
        return (*self.columns, *(name for name in (self.by, self.weights, self.cluster) if name is not None))

    def get_null_means(self, terms: Sequence[Term]) -> Array:
        return resolve_null_means(self.mu0, terms, self.columns, is_difference=self.by is not None)

    def compute_differences(self, moments: ColumnMoments) -> MeanDifferences:
        return MeanDifferences.from_moments(moments, self.get_null_means(moments.terms))

    def compute_column_moments(self, dataset: Dataset) -> ColumnMoments:
        """Return each group's means and variances, from one pass."""
        moments = dataset.run(self._make_column_reduction())
        self.validate_groups(moments.tally, moments.labels, moments.sizes)
        return moments

    def _make_column_reduction(self) -> Reduction:
        required_columns = [] if self.cluster is None else [self.cluster]
        map_partition = partial(
            compute_column_moments, columns=self.columns, by=self.by, required_columns=required_columns
        )
        return Reduction(self.input_columns, map_partition, is_row_additive=True)

    def read_terms(self, dataset: Dataset) -> tuple[Term, ...]:
        """Return the terms of `columns`. Only the levels of a text column cost a pass."""
        terms = dataset.read_first_nonempty(self.input_columns, partial(_get_terms_if_any_row, columns=self.columns))
        if terms is not None and not has_levels(terms):
            return terms
        moments = dataset.run(self._make_column_reduction())
        if not moments.labels:
            self.validate_groups(moments.tally, moments.labels, moments.sizes)
        return moments.terms

    def validate_groups(self, tally: RowCounts, labels: Sequence[Label | None], sizes: Array) -> None:
        """Apply `nan_policy`, and raise `DataError` unless there are the expected groups, of two or more rows."""
        if self.reports_missing:
            tally.enforce(self.nan_policy)
        if self.by is not None and len(labels) != 2:
            message = (
                f"by={self.by!r} must split the rows into two groups, but gives {len(labels):,}: "
                f"{format_names(labels)}. Keep the rows of two groups, or derive a column that has two values."
            )
            raise EmptyGroupError(message, labels) if len(labels) < 2 else DataError(message)
        if not len(sizes) or sizes.min() < 2:
            condition = "" if self.by is None else f" where {self.by!r} is {labels[int(sizes.argmin())]!r}"
            weighting = "" if self.weights is None else f", counted by weights={self.weights!r}"
            raise DataError(f"There is at most one row{condition}{weighting}; a test of means needs at least two.")


def _get_terms_if_any_row(table: Table, columns: Sequence[str]) -> tuple[Term, ...] | None:
    return None if any(table.get_missing_mask(name).all() for name in columns) else table.get_terms(columns)


class TestedTerms(NamedTuple):
    """The indices of the terms in a statistic, and the reason why each other feature is not."""

    indices: Array
    exclusions: dict[str, str]


@dataclass(frozen=True)
class MeanDifferences:
    """Each term's mean, or difference of means, less `null`. A constant's difference within `tolerances` is zero."""

    moments: ColumnMoments
    null: Array
    values: Array
    tolerances: Array
    constant_mask: Array  # The terms that vary within no group.

    @classmethod
    def from_moments(cls, moments: ColumnMoments, null: Array) -> MeanDifferences:
        values = CONTRASTS[len(moments.labels)] @ moments.means - null
        magnitudes = np.abs(moments.means).max(axis=0)
        tolerances = 8 * np.finfo(float).eps * np.maximum(magnitudes, np.abs(null))
        constant_mask = is_constant(moments.within_squares, magnitudes, moments.sizes.sum())
        values = np.where(constant_mask & (np.abs(values) <= tolerances), 0, values)
        return cls(moments, null, values, tolerances, constant_mask)

    @property
    def variance_factor(self) -> float:
        """The variance of a difference over that of a row, if the groups have equal variances."""
        return float((1 / self.moments.sizes).sum())

    @property
    def violated_constants(self) -> Array:
        """The indices of the constant terms that differ from the null."""
        return np.flatnonzero(self.constant_mask & (self.values != 0))

    def format_terms(self, indices: Array) -> str:
        return format_names(self.moments.terms[j].name for j in indices)

    def select_terms(self, reference: str = "first") -> TestedTerms:
        """Return the terms to test: all but reference levels, and constants that agree with the null.

        `reference` is the level that a text column omits:

        - "first", in sorted order;
        - "frequent", the most frequent one, which leaves rare levels to be tested;
        - "unique", the same, or none if several are as frequent, so that the names of levels do not matter;
        - "none".

        A column of one or two levels always omits one.
        """
        terms = self.moments.terms
        levels: dict[str, list[int]] = {}
        for j, term in enumerate(terms if has_levels(terms) else ()):
            if term.level is not None:
                levels.setdefault(term.column, []).append(j)
        design = drop_reference_levels(terms, list(levels)) if levels else Design((), terms)
        group_counts = (self.moments.sizes[:, None] * self.moments.means).round(6) if levels else np.zeros((0, 0))
        omitted = []
        for indices in levels.values():
            totals = group_counts[:, indices].sum(axis=0)
            is_retained = reference == "none" or (reference == "unique" and np.sum(totals == totals.max()) > 1)
            if reference == "first":
                omitted.append(indices[0])
            elif len(indices) <= 2 or not is_retained:
                omitted.append(indices[np.lexsort((-group_counts[-1, indices], -totals))[0]])
        candidates = np.delete(np.arange(len(terms)), np.array(omitted, dtype=int))
        is_inert = self.constant_mask[candidates] & (self.values[candidates] == 0)
        exclusions = design.set_aside | {terms[j].name: "constant" for j in candidates[is_inert]}
        return TestedTerms(candidates[~is_inert], exclusions)

    def drop_duplicates(self, tested: TestedTerms, **evidence: Any) -> TestedTerms:
        """Return `tested` without the terms that repeat another, and are as far from the null.

        `evidence` is the `products` or `fingerprints` of the tested terms, as `find_exclusions` takes them.
        """
        terms = [self.moments.terms[j] for j in tested.indices]
        constant_mask = self.constant_mask[tested.indices] | evidence.pop("skip_mask", False)
        exclusions = find_exclusions(terms, constant_mask, **evidence)
        if not any(exclusion.duplicate_of for exclusion in exclusions.values()):
            return tested
        norms = np.sqrt(np.where(constant_mask, 1, self.moments.within_squares[tested.indices]))
        distances = {term.name: d for term, d in zip(terms, np.abs(self.values[tested.indices]) / norms, strict=True)}
        reasons = {
            name: exclusion.reason
            for name, exclusion in exclusions.items()
            if exclusion.duplicate_of
            and math.isclose(distances[name], distances[exclusion.duplicate_of], rel_tol=1e-5, abs_tol=1e-9)
        }
        is_retained = np.array([term.name not in reasons for term in terms])
        return TestedTerms(tested.indices[is_retained], tested.exclusions | reasons)

    def reject_with_certainty(self, method: str, indices: Array) -> TestResult | None:
        """Return a p-value of zero if there are `indices`: terms without sampling error that differ from the null."""
        if not len(indices):
            return None
        note = (
            f"The p-value is zero because {self.format_terms(indices)} is constant, or determined by other columns, "
            "and differs from the null hypothesis."
        )
        return TestResult(method, Significance(np.inf, -np.inf), self.moments, notes=(note,))
