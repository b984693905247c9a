"""`Moments`: counts, means and centered cross-products, which merge exactly and in any order."""

import html
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from dask_distinf.errors import DataError, LimitError, format_names, require_columns
from dask_distinf.numerics.kernels import merge_cells
from dask_distinf.storage.saved import Floats, Ints, PackedFloats, Saveable, saved_keys
from dask_distinf.summaries.keys import Label, require_comparable_labels, upgrade_label
from dask_distinf.summaries.row_counts import RowCounts
from dask_distinf.summaries.terms import Term, get_column_levels, get_indices, get_term_names, merge_terms

Key = tuple[Label | None, ...]

MAX_GROUPS = 100_000
MAX_BYTES = 2**30
_CELL_ARRAYS = ("counts", "left_out", "weights", "means", "scatters", "zero_weight_counts")


def check_size(cell_count: int, term_count: int, by: Sequence[str]) -> None:
    """Refuse `Moments` that would exceed `MAX_GROUPS` or `MAX_BYTES`, before they are allocated."""
    if cell_count > MAX_GROUPS:
        raise LimitError(
            f"Grouping by {format_names(by)} gives over {MAX_GROUPS:,} groups. Group by something coarser."
        )
    if (byte_count := 8 * cell_count * term_count**2) > MAX_BYTES:
        groups = f" in {cell_count:,} groups" if cell_count > 1 else ""
        raise LimitError(
            f"The cross-products of {term_count:,} columns{groups} take {byte_count / 1e9:,.1f} GB for each partition, "
            f"and the limit is {MAX_BYTES / 1e9:.1f} GB. Use fewer columns or groups, or a method that needs no such "
            "matrix: SelectiveLasso, SparseLinearDiscriminant or mean_test with their default options, or "
            "DebiasedLasso(coefficients=[...])."
        )


@saved_keys(
    "columns",
    "terms",
    "by",
    "keys",
    "weight_column",
    "counts",
    "left_out",
    "missing",
    "weights",
    "means",
    "scatters",
    "zero_weight_counts",
    "label_format",
    has_integer_weights="whole_weights",
)
@dataclass(frozen=True, eq=False, repr=False)
class Moments(Saveable):
    """The sufficient statistics of some rows for least squares, LDA and Hotelling's test. Made by `moments`.

    ``a + b`` summarizes the rows of both. `n`, `mean`, `scatter` and `cov` describe all groups together, and `split`
    gives each group's own. The arrays have an entry for each cell, that is, for each combination of the columns `by`.

    Attributes
    ----------
    columns : tuple of str
        The summarized columns.
    terms : tuple of Term
        Their terms. A categorical column has an indicator for every level.
    by : tuple of str
        The grouping columns.
    keys : tuple of tuple
        The labels of each cell, with None for a missing one.
    weight_column : str or None
        The column of row weights.
    has_integer_weights : bool
        Whether every row weight is an integer.
    counts, left_out : ndarray
        The number of rows that were used, and that were omitted for missing values.
    missing : dict of ndarray
        The number of missing values in each column that has any.
    weights : ndarray
        The sum of the row weights. It is zero for a cell that exists only to count omitted rows.
    means : ndarray of shape (cells, terms)
    scatters : ndarray of shape (cells, terms, terms)
        The centered cross-products.
    zero_weight_counts : ndarray or None
        With a `weight_column`, the number of used rows whose weight is zero.
    label_format : {None, 1}
        1 if some labels come from a format 1 file, which spelled times in each column's own zone and type.
    """

    columns: tuple[str, ...]
    terms: tuple[Term, ...]
    by: tuple[str, ...]
    keys: tuple[Key, ...]
    weight_column: str | None
    has_integer_weights: bool
    counts: Ints
    left_out: Ints
    missing: dict[str, Ints]
    weights: Floats
    means: PackedFloats
    scatters: PackedFloats
    zero_weight_counts: Ints | None = None
    label_format: Literal[1] | None = None

    @property
    def n(self) -> float:
        """The number of rows, or the sum of their weights."""
        return float(self.weights.sum())

    @property
    def positive_weight_count(self) -> int:
        """The number of used rows whose weight is not zero."""
        return int(self.counts.sum() - (0 if self.zero_weight_counts is None else self.zero_weight_counts.sum()))

    @property
    def mean(self) -> Floats:
        """The mean of each term."""
        return self._total.means[0]

    @property
    def scatter(self) -> Floats:
        """The terms' centered cross-products."""
        return self._total.scatters[0]

    @property
    def tally(self) -> RowCounts:
        """The numbers of rows that were used and omitted."""
        missing = {name: total for name, counts in self.missing.items() if (total := int(counts.sum()))}
        return RowCounts(
            used=int(self.counts.sum()), left_out=int(self.left_out.sum()), missing=dict(sorted(missing.items()))
        )

    @property
    def _total(self) -> Moments:
        return self if len(self.keys) == 1 else self._pooled

    @cached_property
    def _pooled(self) -> Moments:
        return self.pool()

    def cov(self) -> pd.DataFrame:
        """Return the covariance matrix of the terms, with divisor n - 1."""
        names = get_term_names(self.terms)
        return pd.DataFrame(self.scatter / (self.n - 1), index=names, columns=names)

    def summary(self) -> pd.DataFrame:
        """Return the size, mean and standard deviation of each term, in each group."""
        cells = np.flatnonzero(self.weights)
        names = get_term_names(self.terms)
        if self.by:
            labels = [(*self.keys[cell], name) for cell in cells for name in names]
            index = pd.MultiIndex.from_tuples(labels, names=[*self.by, "feature"])
        else:
            index = pd.Index(names * len(cells), name="feature")
        sizes = np.repeat(self.weights[cells], len(self.terms))
        squares = self.scatters.diagonal(axis1=1, axis2=2)[cells].ravel().clip(0)
        std = np.sqrt(squares / np.where(sizes > 1, sizes - 1, np.nan))
        return pd.DataFrame({"n": sizes, "mean": self.means[cells].ravel(), "std": std}, index=index)

    def __repr__(self) -> str:
        groups = f" in {np.count_nonzero(self.weights):,} groups by {format_names(self.by)}" if self.by else ""
        return f"<Moments of {self.tally.used:,} rows{groups}: {format_names(self.columns)}>"

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(repr(self)[1:-1])}</p>{self.summary().to_html(max_rows=30)}"

    def __add__(self, other: Moments) -> Moments:
        if not isinstance(other, Moments):
            return NotImplemented
        if self.label_format:
            return merge_moments([self, _respell_labels(other, like=self)])
        return merge_moments([_respell_labels(self, like=other) if other.label_format else self, other])

    def __radd__(self, other: Any) -> Moments:
        return self if other == 0 else NotImplemented  # The built-in `sum` starts from 0.

    def pool(self, by: Sequence[str] = ()) -> Moments:
        """Merge groups.

        Parameters
        ----------
        by : sequence of str
            The grouping columns to retain. By default none.

        Returns
        -------
        Moments
        """
        return self if tuple(by) == self.by else merge_moments([self], tuple(by))

    def split(self, by: str) -> dict[Label, Moments]:
        """Return the `Moments` of each group that has rows.

        Parameters
        ----------
        by : str
            One of the grouping columns.

        Returns
        -------
        dict
            By label, in sorted order.
        """
        return {label: group for label, group in self.split_all(by).items() if label is not None and group.n}

    def split_all(self, by: str) -> dict[Label | None, Moments]:
        """Return what `split` does, with the groups whose rows were all omitted, and with None for a missing label."""
        axis = self._get_axis(by)
        cells = defaultdict(list)
        for cell, key in enumerate(self.keys):
            cells[key[axis]].append(cell)
        arrays = {name: array for name in _CELL_ARRAYS if (array := getattr(self, name)) is not None}
        return {
            label: replace(
                self,
                by=self.by[:axis] + self.by[axis + 1 :],
                keys=tuple(self.keys[cell][:axis] + self.keys[cell][axis + 1 :] for cell in cells[label]),
                missing={name: counts[cells[label]] for name, counts in self.missing.items()},
                **{name: array[cells[label]] for name, array in arrays.items()},
            )
            for label in sorted(cells, key=lambda label: _get_sort_key((label,)))
        }

    def select(self, columns: Sequence[str]) -> Moments:
        """Return the `Moments` of the same rows and fewer columns, without the levels that no row has.

        Parameters
        ----------
        columns : sequence of str
            The columns to retain, in their new order.

        Returns
        -------
        Moments
        """
        require_columns(columns, self.columns)
        column_indices = {column: index for index, column in enumerate(columns)}
        terms = [
            term
            for term, occurs in zip(self.terms, self.means.any(axis=0), strict=True)
            if term.column in column_indices and (term.level is None or occurs)
        ]
        terms.sort(key=lambda term: column_indices[term.column])
        selected = self.take(terms if self.n else [])
        return selected if selected.columns == tuple(columns) else replace(selected, columns=tuple(columns))

    def take(self, terms: Sequence[Term]) -> Moments:
        """Return the `Moments` of the same rows, with only `terms` and in their order."""
        if tuple(terms) == self.terms:
            return self
        indices = get_indices(terms, self.terms)
        scatters = self.scatters.take(indices, axis=1).take(indices, axis=2)
        return replace(self, terms=tuple(terms), means=self.means.take(indices, axis=1), scatters=scatters)

    def require_integer_weights(self) -> None:
        """Refuse weights that cannot be counts of rows, since a standard error would be wrong for them."""
        if not self.has_integer_weights:
            raise DataError(
                f"The weights in {self.weight_column!r} are not whole numbers. Weights count repeated rows; "
                "p-values and intervals would be wrong for sampling or precision weights."
            )

    def _get_axis(self, by: str) -> int:
        if by not in self.by:
            raise DataError(f"These Moments are not grouped by {by!r}. Compute them with moments(df, by={by!r}).")
        return self.by.index(by)

    @classmethod
    def _migrate_saved(cls, content: dict[str, Any], _version: int) -> dict[str, Any]:
        return {**content, "zero_weight_counts": None, "label_format": 1}

    def _validate_loaded(self) -> None:
        cell_count = len(self.keys)
        term_count = len(self.terms)
        vectors = [self.counts, self.left_out, self.weights, *self.missing.values()]
        vectors += [] if self.zero_weight_counts is None else [self.zero_weight_counts]
        if not (
            all(vector.shape == (cell_count,) and (vector >= 0).all() for vector in vectors)
            and self.means.shape == (cell_count, term_count)
            and self.scatters.shape == (cell_count, term_count, term_count)
            and all(len(key) == len(self.by) for key in self.keys)
            and len(set(self.terms)) == term_count
            and {term.column for term in self.terms} <= set(self.columns)
            and all(np.isfinite(array).all() for array in (self.weights, self.means, self.scatters))
        ):
            raise ValueError("the arrays do not fit the columns and groups")


def _get_sort_key(key: Key) -> tuple[Any, ...]:
    return tuple((2, 0) if label is None else (isinstance(label, str), label) for label in key)


def _get_labels(moments: Moments) -> dict[str, Sequence[Label | None]]:
    """Return the labels of each grouping column and each categorical column."""
    return {**get_column_levels(moments.terms), **dict(zip(moments.by, zip(*moments.keys, strict=True), strict=False))}


def _respell_labels(moments: Moments, like: Moments) -> Moments:
    """Return `moments` with each time that `like` also has spelled as it is there."""
    spellings = {
        (column, upgrade_label(label)): label
        for column, labels in _get_labels(like).items()
        for label in labels
        if label is not None
    }
    exact = {(column, label) for column, labels in _get_labels(like).items() for label in labels}

    def respell(column: str, label: Label | None) -> Label | None:
        if label is None or (column, label) in exact:
            return label
        return spellings.get((column, upgrade_label(label)), label)

    return replace(
        moments,
        terms=tuple(term._replace(level=respell(term.column, term.level)) for term in moments.terms),
        keys=tuple(tuple(map(respell, moments.by, key, strict=True)) for key in moments.keys),
    )


def _require_same_columns(first: Moments, other: Moments) -> None:
    if mismatched := set(first.columns) ^ set(other.columns):
        raise DataError(f"These Moments cannot be added: only one of them has {format_names(sorted(mismatched))}.")
    if first.by != other.by:
        raise DataError(f"Moments by {list(first.by)} cannot be added to Moments by {list(other.by)}.")


def merge_moments(parts: Sequence[Moments], by: tuple[str, ...] | None = None) -> Moments:
    """Return the `Moments` of the rows of all `parts`, grouped as they are or by `by`, a subset of their grouping."""
    first = parts[0]
    for other in parts[1:]:
        _require_same_columns(first, other)
    if by is None:
        by = first.by
        part_keys = [part.keys for part in parts]
    else:
        axes = [first._get_axis(name) for name in by]
        part_keys = [tuple(tuple(key[axis] for axis in axes) for key in part.keys) for part in parts]
    for axis, name in enumerate(by):
        require_comparable_labels(name, ((key[axis] for key in keys) for keys in set(part_keys)))
    keys = tuple(sorted(set().union(*part_keys), key=_get_sort_key)) if by else ((),)
    terms = merge_terms([part.terms for part in parts], first.columns)
    check_size(len(keys), len(terms), by)
    weight_column = next((part.weight_column for part in parts if part.weight_column), None)
    total = Moments(
        columns=first.columns,
        terms=terms,
        by=by,
        keys=keys,
        weight_column=weight_column,
        has_integer_weights=all(part.has_integer_weights for part in parts),
        counts=np.zeros(len(keys), dtype=np.int64),
        left_out=np.zeros(len(keys), dtype=np.int64),
        missing={name: np.zeros(len(keys), dtype=np.int64) for part in parts for name in part.missing},
        weights=np.zeros(len(keys)),
        means=np.zeros((len(keys), len(terms))),
        scatters=np.zeros((len(keys), len(terms), len(terms))),
        zero_weight_counts=np.zeros(len(keys), dtype=np.int64) if weight_column else None,
        label_format=next((part.label_format for part in parts if part.label_format), None),
    )
    for part, cell_keys in zip(parts, part_keys, strict=True):
        _add_cells(total, part, cells=get_indices(cell_keys, keys))
    return total


def _add_cells(total: Moments, part: Moments, cells: Ints) -> None:
    """Add cell i of `part` to cell ``cells[i]`` of `total`, in place."""
    np.add.at(total.counts, cells, part.counts)
    np.add.at(total.left_out, cells, part.left_out)
    if total.zero_weight_counts is not None and part.zero_weight_counts is not None:
        np.add.at(total.zero_weight_counts, cells, part.zero_weight_counts)
    for name, counts in part.missing.items():
        np.add.at(total.missing[name], cells, counts)
    merge_cells(
        weights=np.require(part.weights, requirements=["C", "W"]),
        means=np.require(part.means, requirements=["C", "W"]),
        scatters=np.require(part.scatters, requirements=["C", "W"]),
        cells=cells,
        terms=get_indices(part.terms, total.terms),
        total_weights=total.weights,
        total_means=total.means,
        total_scatters=total.scatters,
        delta=np.empty(len(total.terms)),
    )
