"""`ColumnMoments`: the univariate moments of each term, in O(p) numbers that merge exactly."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dask_distinf.errors import DataError
from dask_distinf.storage.saved import Floats, Matrix, PackedFloats, saved_keys
from dask_distinf.summaries.alignment import expand_to_terms, merge_term_pair
from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.moments import Moments
from dask_distinf.summaries.row_counts import RowCounts
from dask_distinf.summaries.terms import Label, Term, get_indices, merge_terms

PROBE_COUNT = 4

_GROUP_BY_TERM_FIELDS = ("squares", "cubes", "fourths", "minima", "maxima")


@saved_keys("columns", "terms", "augmented_means", "augmented_squares", "augmented_products")
@dataclass(frozen=True, eq=False, kw_only=True)
class TargetProducts:
    """The centered products of the features with a target.

    The augmented arrays have `PROBE_COUNT` random columns after the target's terms. The products with these probes
    identify duplicate features without comparing all pairs.

    Parameters
    ----------
    columns : tuple of str
        The feature columns.
    terms : tuple of Term
        One numeric target, or the indicators of a column's classes.
    augmented_means, augmented_squares : ndarray of shape (targets + probes,)
    augmented_products : ndarray of shape (features, targets + probes)
    """

    columns: tuple[str, ...]
    terms: tuple[Term, ...]
    augmented_means: Floats
    augmented_squares: Floats
    augmented_products: Matrix

    @property
    def means(self) -> Floats:
        """The mean of each target term."""
        return self.augmented_means[:-PROBE_COUNT]

    @property
    def squares(self) -> Floats:
        """The centered sum of squares of each target term."""
        return self.augmented_squares[:-PROBE_COUNT]

    @property
    def products(self) -> Floats:
        """The centered products, of shape (features, targets)."""
        return self.augmented_products[:, :-PROBE_COUNT]

    @property
    def probe_products(self) -> Floats:
        """The centered products, of shape (features, probes)."""
        return self.augmented_products[:, -PROBE_COUNT:]

    def expand_targets(self, terms: tuple[Term, ...]) -> TargetProducts:
        """Return the same products with the target `terms`, of which the new ones are zero on all rows."""
        if terms == self.terms:
            return self

        def expand(values: Array) -> Array:
            targets = expand_to_terms(values[..., :-PROBE_COUNT], self.terms, terms)
            return np.concatenate([targets, values[..., -PROBE_COUNT:]], axis=-1)

        return replace(
            self,
            terms=terms,
            augmented_means=expand(self.augmented_means),
            augmented_squares=expand(self.augmented_squares),
            augmented_products=expand(self.augmented_products),
        )


@saved_keys(
    "terms",
    "labels",
    "squares",
    "cubes",
    "fourths",
    "minima",
    "maxima",
    "targets",
    bucket_counts="counts",
    bucket_means="centres",
    row_counts="tally",
)
@dataclass(frozen=True, eq=False, kw_only=True)
class ColumnMoments:
    """The size of each group of rows, and each term's mean and central power sums in it. ``a + b`` merges exactly.

    A part that a method does not need is None, and is not sent. `summaries.column_pass` computes these from rows.

    Parameters
    ----------
    terms : tuple of Term
    labels : tuple
        The sorted labels of the groups that have complete rows. Ungrouped rows are one group, labeled None.
    bucket_means : ndarray of shape (groups, buckets, terms)
        The rows of a group may be subdivided into buckets. Usually there is one.
    squares : ndarray of shape (groups, terms)
        The sums of squares about the group's mean.
    bucket_counts : ndarray of shape (groups, buckets), optional
        May be omitted for ungrouped rows in one bucket, which `row_counts` counts. Read it through `counts`.
    row_counts : RowCounts, optional
        May be omitted if missing values are not reported. Read it through `tally`.
    cubes, fourths : ndarray of shape (groups, terms), optional
        The sums of third and fourth powers about the group's mean.
    minima, maxima : ndarray of shape (groups, terms), optional
    targets : TargetProducts, optional
        Only for ungrouped rows.
    """

    terms: tuple[Term, ...]
    labels: tuple[Label | None, ...]
    bucket_means: PackedFloats
    squares: Matrix
    bucket_counts: Matrix | None = None
    row_counts: RowCounts | None = None
    cubes: Matrix | None = None
    fourths: Matrix | None = None
    minima: Matrix | None = None
    maxima: Matrix | None = None
    targets: TargetProducts | None = None

    @classmethod
    def from_moments(cls, moments: Moments) -> ColumnMoments:
        """Return the diagonal of `moments`, which are grouped by at most one column."""
        cells = np.flatnonzero(moments.weights)
        return cls(
            terms=moments.terms,
            labels=tuple(moments.keys[cell][0] if moments.by else None for cell in cells),
            bucket_counts=moments.weights[cells, None],
            bucket_means=moments.means[cells, None],
            squares=moments.scatters.diagonal(axis1=1, axis2=2)[cells].clip(0),
            row_counts=moments.tally,
        )

    @classmethod
    def _migrate_saved(cls, content: dict[str, Any], version: int) -> dict[str, Any]:
        return dict.fromkeys(["cubes", "fourths", "minima", "maxima", "targets"]) | content

    @property
    def counts(self) -> Floats:
        """The number of rows, of shape (groups, buckets)."""
        if self.bucket_counts is None:
            return np.full((len(self.labels), 1), float(self.tally.used))
        return self.bucket_counts

    @property
    def tally(self) -> RowCounts:
        """The rows that were used and left out."""
        return RowCounts(int(self.sizes.sum())) if self.row_counts is None else self.row_counts

    @property
    def n(self) -> int:
        """The number of complete rows."""
        return self.tally.used

    @cached_property
    def sizes(self) -> Floats:
        """The number of rows in each group, or the sum of their weights."""
        return self.counts.sum(axis=1)

    @cached_property
    def means(self) -> Floats:
        """The means, of shape (groups, terms)."""
        if self.bucket_means.shape[1] == 1:
            return self.bucket_means[:, 0]
        # Averaging the offsets from the largest bucket keeps the mean of a constant exact.
        reference = self.bucket_means[np.arange(len(self.labels)), self.counts.argmax(axis=1)]
        fractions = self.counts / np.maximum(self.sizes[:, None], 1)
        return reference + np.einsum("gb,gbj->gj", fractions, self.bucket_means - reference[:, None])

    @property
    def variances(self) -> Floats:
        """The variances with divisor n - 1, of shape (groups, terms)."""
        return self.squares / np.maximum(self.sizes - 1, 1)[:, None]

    @property
    def mean(self) -> Floats:
        """The mean of each term of ungrouped rows."""
        (mean,) = self.means
        return mean

    @property
    def within_squares(self) -> Floats:
        """Each term's centered sum of squares, added over the groups."""
        return self.squares.sum(axis=0)

    @property
    def target(self) -> TargetProducts:
        """The products with the target, which must have been computed."""
        assert self.targets is not None
        return self.targets

    def validate_shapes(self) -> None:
        """Raise `ValueError` if the arrays of a loaded file do not match its groups and terms."""
        group_count = len(self.labels)
        term_count = len(self.terms)
        if not (
            self.counts.shape == (group_count, 1)
            and self.bucket_means.shape == (group_count, 1, term_count)
            and all(array.shape == (group_count, term_count) for array in self._get_term_arrays().values())
        ):
            raise ValueError("the column moments do not match their groups and terms")

    def merge_buckets(self) -> ColumnMoments:
        """Return the same moments with one bucket in each group."""
        if self.bucket_means.shape[1] == 1:
            return self
        return replace(self, bucket_counts=self.sizes[:, None], bucket_means=self.means[:, None])

    def take(self, terms: Sequence[Term]) -> ColumnMoments:
        """Return the moments of `terms` only, in that order."""
        if tuple(terms) == self.terms:
            return self
        indices = get_indices(terms, self.terms)
        return self._map_terms(tuple(terms), lambda values: values[..., indices])

    def expand_terms(self, terms: tuple[Term, ...]) -> ColumnMoments:
        """Return the moments of `terms`, of which the new ones are zero on all rows."""
        if terms == self.terms:
            return self
        return self._map_terms(terms, lambda values: expand_to_terms(values, self.terms, terms))

    def to_uncentered(self) -> ColumnMoments:
        """Return the sums about zero of ungrouped rows with a target, for a model without an intercept."""
        target_means = self.target.augmented_means
        return replace(
            self,
            bucket_means=np.zeros_like(self.bucket_means),
            squares=self.squares + self.n * self.means**2,
            targets=replace(
                self.target,
                augmented_means=np.zeros_like(target_means),
                augmented_squares=self.target.augmented_squares + self.n * target_means**2,
                augmented_products=self.target.augmented_products + np.outer(self.n * self.mean, target_means),
            ),
        )

    def __add__(self, other: ColumnMoments) -> ColumnMoments:
        row_counts = None if self.row_counts is None else self.tally + other.tally
        if not (self.labels and other.labels):
            return replace(self if self.labels else other, row_counts=row_counts)
        if len({isinstance(label, str) for label in (*self.labels, *other.labels)}) > 1:
            raise DataError("The group column holds text in some partitions and numbers in others.")
        if self.targets is None:
            terms = merge_term_pair(self.terms, other.terms)
        else:
            terms = merge_terms([self.terms, other.terms], self.targets.columns)
        labels = tuple(sorted({*self.labels, *other.labels}))  # type: ignore[type-var]
        first = self.expand_terms(terms)._expand_groups(labels)
        second = other.expand_terms(terms)._expand_groups(labels)
        counts = first.counts + second.counts
        bucket_fractions = (second.counts / np.where(counts > 0, counts, 1))[..., None]
        return ColumnMoments(
            terms=terms,
            labels=labels,
            bucket_counts=None if self.bucket_counts is None else counts,
            bucket_means=first.bucket_means + (second.bucket_means - first.bucket_means) * bucket_fractions,
            row_counts=row_counts,
            targets=None if self.targets is None else _merge_targets(first, second),
            **_merge_term_arrays(first, second),
        )

    def _get_term_arrays(self) -> dict[str, Any]:
        return {name: array for name in _GROUP_BY_TERM_FIELDS if (array := getattr(self, name)) is not None}

    def _map_terms(self, terms: tuple[Term, ...], function: Any) -> ColumnMoments:
        """Apply `function` to every array, with the terms as its last axis."""
        arrays = {name: function(array) for name, array in self._get_term_arrays().items()}
        if self.targets is not None:
            products = function(self.targets.augmented_products.T).T
            arrays["targets"] = replace(self.targets, augmented_products=products)
        return replace(self, terms=terms, bucket_means=function(self.bucket_means), **arrays)

    def _expand_groups(self, labels: tuple[Label | None, ...]) -> ColumnMoments:
        """Return the same moments with the groups `labels`, of which the new ones are empty."""
        if labels == self.labels:
            return self
        indices = get_indices(self.labels, labels)
        arrays: dict[str, Any] = self._get_term_arrays()
        arrays |= {"bucket_counts": self.counts, "bucket_means": self.bucket_means}
        for name, array in arrays.items():
            empty_value = {"minima": np.inf, "maxima": -np.inf}.get(name, 0.0)
            arrays[name] = np.full((len(labels), *array.shape[1:]), empty_value)
            arrays[name][indices] = array
        return replace(self, labels=labels, **arrays)


def shift_power_sums(power_sums: Sequence[Any], offset: Array) -> list[Array]:
    """Return the sums of the powers 0, 1, 2, ... of ``x + offset``, given those of x."""
    shifted = list(power_sums)
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(1, len(shifted)):  # The binomial expansion, as repeated steps of Pascal's rule.
            for power in range(len(shifted) - 1, start - 1, -1):
                shifted[power] = shifted[power] + offset * shifted[power - 1]
    return shifted


def _merge_term_arrays(first: ColumnMoments, second: ColumnMoments) -> dict[str, Any]:
    """Merge the power sums and ranges of two summaries that have the same groups and terms."""
    difference = second.means - first.means
    fraction = (second.sizes / (first.sizes + second.sizes))[:, None]
    merged = {"squares": first.squares + second.squares + first.sizes[:, None] * fraction * difference * difference}
    if names := [name for name in ("cubes", "fourths") if all(getattr(m, name) is not None for m in (first, second))]:
        first_sums, second_sums = (
            shift_power_sums([part.sizes[:, None], 0, part.squares, *(getattr(part, name) for name in names)], offset)
            for part, offset in [(first, -fraction * difference), (second, (1 - fraction) * difference)]
        )
        with np.errstate(over="ignore", invalid="ignore"):
            merged |= {name: first_sums[power] + second_sums[power] for power, name in enumerate(names, start=3)}
    for name, combine in [("minima", np.minimum), ("maxima", np.maximum)]:
        if getattr(first, name) is not None:
            merged[name] = combine(getattr(first, name), getattr(second, name))
    return merged


def _merge_targets(first: ColumnMoments, second: ColumnMoments) -> TargetProducts:
    terms = merge_terms([first.target.terms, second.target.terms], [first.target.terms[0].column])
    left = first.target.expand_targets(terms)
    right = second.target.expand_targets(terms)
    difference = right.augmented_means - left.augmented_means
    fraction = second.n / (first.n + second.n)
    weighted_difference = first.n * fraction * difference
    between_products = np.outer(second.mean - first.mean, weighted_difference)
    return replace(
        left,
        augmented_means=left.augmented_means + fraction * difference,
        augmented_squares=left.augmented_squares + right.augmented_squares + weighted_difference * difference,
        augmented_products=left.augmented_products + right.augmented_products + between_products,
    )
