"""The passes that reduce one partition's rows to `ColumnMoments`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np
from numba import njit

from dask_distinf.errors import DataError, LimitError
from dask_distinf.summaries.blocks import Array, RowBlocks
from dask_distinf.summaries.classes import split_by_class, to_matrix
from dask_distinf.summaries.column_moments import PROBE_COUNT, ColumnMoments, TargetProducts, shift_power_sums
from dask_distinf.summaries.moments_request import assign_cells
from dask_distinf.summaries.row_counts import RowCounts
from dask_distinf.summaries.table import Table
from dask_distinf.summaries.terms import Label, Term, check_squares, get_indices

MAX_CLASSES = 1_000
MAX_MEANS = 2**27


@njit(cache=True, nogil=True, fastmath={"reassoc"})
def add_powers(values: Array, shifts: Array, sums: Array) -> None:
    """Add the first four powers of each row of `values`, less its entry of `shifts`, to a column of `sums`."""
    for j in range(len(values)):
        first = second = third = fourth = 0.0
        for i in range(values.shape[1]):
            value = values[j, i] - shifts[j]
            square = value * value
            first += value
            second += square
            third += square * value
            fourth += square * square
        sums[0, j] += first
        sums[1, j] += second
        sums[2, j] += third
        sums[3, j] += fourth


@njit(cache=True, nogil=True)
def _add_rows(
    values: Array, groups: Array, buckets: Array, counts: Array, shifts: Array, sums: Array, squares: Array,
    cubes: Array,
) -> None:  # fmt: skip
    """Add each row, less the first row of its group, to the sums of its bucket and the powers of its group."""
    for i in range(len(values)):
        group = groups[i]
        shift = shifts[group]
        bucket_sums = sums[group, buckets[i]]
        group_squares = squares[group]
        if len(shift) and np.isnan(shift[0]):
            for j in range(len(shift)):
                shift[j] = values[i, j]
        counts[group, buckets[i]] += 1
        for j in range(len(shift)):
            value = values[i, j] - shift[j]
            bucket_sums[j] += value
            group_squares[j] += value * value
        for j in range(len(cubes)):
            value = values[i, j] - shift[j]
            cubes[j] += value * value * value


class _PowerSums:
    """Sums of powers about each group's first row, which keeps them small, and exactly zero for a constant."""

    def __init__(self, group_count: int, bucket_count: int, term_count: int, has_cubes: bool) -> None:
        self.counts = np.zeros((group_count, bucket_count))
        self.sums = np.zeros((group_count, bucket_count, term_count))
        self.shifts = np.full((group_count, term_count), np.nan)
        self.squares = np.zeros((group_count, term_count))
        self.has_cubes = has_cubes
        self.cubes = np.zeros(term_count if has_cubes else 0)

    def add_rows(self, matrix: Array, groups: Array, buckets: Array) -> None:
        matrix = np.ascontiguousarray(matrix).view()
        matrix.flags.writeable = False  # Like Arrow's buffers, so that the kernel is compiled once for each dtype.
        _add_rows(matrix, groups, buckets, self.counts, self.shifts, self.sums, self.squares, self.cubes)

    def add_columns(self, columns: Array) -> None:
        """Add a block of shape (terms, rows) without transposing it. There must be one group and one bucket."""
        if not self.counts.any():
            self.shifts[0] = columns[:, 0]
        powers = np.zeros((4, len(columns)))
        add_powers(np.ascontiguousarray(columns), self.shifts[0], powers)
        sums, squares, cubes, _ = powers
        self.counts += columns.shape[1]
        with np.errstate(over="ignore", invalid="ignore"):
            self.sums += sums
            self.squares += squares
            self.cubes += cubes

    def append_indicators(self, level_counts: Array, order: Array) -> None:
        """Append the indicators, whose power sums all equal `level_counts`, and put the terms in `order`."""
        if not level_counts.shape[2]:
            return
        group_counts = level_counts.sum(axis=1)
        self.sums = np.concatenate([self.sums, level_counts], axis=-1)[..., order]
        self.squares = np.concatenate([self.squares, group_counts], axis=-1)[..., order]
        self.shifts = np.concatenate([self.shifts, np.zeros_like(group_counts)], axis=-1)[..., order]
        if self.has_cubes:
            self.cubes = np.concatenate([self.cubes, group_counts[0]])[order]

    def to_moments(self, terms: tuple[Term, ...], labels: Sequence[Label | None], tally: RowCounts) -> ColumnMoments:
        """Return the central moments, without the groups and levels that no complete row has."""
        check_squares(self.squares, terms)
        groups = np.flatnonzero(self.counts.any(axis=1))
        counts = self.counts[groups]
        sums = self.sums[groups]
        sizes = counts.sum(axis=1, keepdims=True)
        offsets = sums.sum(axis=1) / sizes
        squares = (self.squares[groups] - sizes * offsets**2).clip(0)
        means = (self.shifts[groups, None] + sums / np.maximum(counts, 1)[..., None]) * (counts > 0)[..., None]
        cubes = None
        if self.has_cubes:
            cubes = shift_power_sums([sizes, sizes * offsets, self.squares[groups], self.cubes], -offsets)[3]
        moments = ColumnMoments(
            terms=terms,
            labels=tuple(labels[group] for group in groups.tolist()),
            bucket_counts=counts,
            bucket_means=means,
            squares=squares,
            cubes=cubes,
            row_counts=tally,
        )
        return _drop_absent_levels(moments)


def _drop_absent_levels(moments: ColumnMoments) -> ColumnMoments:
    means = moments.bucket_means
    return moments.take([term for j, term in enumerate(moments.terms) if term.level is None or means[..., j].any()])


def compute_column_moments(
    table: Table,
    columns: Sequence[str],
    by: str | None = None,
    *,
    buckets: Array | None = None,
    bucket_count: int = 1,
    required_columns: Sequence[str] = (),
) -> ColumnMoments:
    """Return the means and squares of `columns` in each group of `by`; without `by`, the cubes too.

    `buckets` assigns each row to one of `bucket_count` buckets. A row is used only if it also has `required_columns`.
    """
    terms = table.get_terms(columns)
    grouping = [] if by is None else [by]
    groups, keys = assign_cells(table, grouping)
    if len(keys) > MAX_CLASSES:
        raise LimitError(f"Column {by!r} has over {MAX_CLASSES:,} distinct values, too many for groups. Bin it.")
    if len(keys) * bucket_count * len(terms) > MAX_MEANS:
        raise LimitError(
            f"{len(keys) * bucket_count:,} groups or buckets of {len(terms):,} features have over {MAX_MEANS:,} "
            "means. Use fewer of either."
        )
    buckets = np.zeros(len(table), dtype=np.intp) if buckets is None else buckets
    labels = [key[0] if key else None for key in keys]
    if len(columns) == 1 and not required_columns and table.get_kind(columns[0]) == "vectors" and (None,) not in keys:
        vectors = table.get_numbers(columns[0])
        if vectors.dtype in (np.float32, np.float64):  # Read without a copy, unless a value proves to be missing.
            sums = _PowerSums(len(keys), bucket_count, len(terms), has_cubes=by is None)
            sums.add_rows(vectors, groups, buckets)
            if np.isfinite(sums.squares).all():
                return sums.to_moments(terms, labels, RowCounts(len(table)))
    rows = RowBlocks(table, terms, [*columns, *required_columns, *grouping])
    dense_count = sum(term.level is None for term in terms)
    sums = _PowerSums(len(keys), bucket_count, dense_count, has_cubes=by is None)
    level_counts = np.zeros((len(keys), bucket_count, len(terms) - dense_count))
    for block in rows:
        if by is None and bucket_count == 1:
            sums.add_columns(block.dense)
        else:
            sums.add_rows(block.dense.T, groups[block.indices], buckets[block.indices])
        for codes in block.codes:
            starts = (groups[block.indices] * bucket_count + buckets[block.indices]) * level_counts.shape[2]
            np.add.at(level_counts.reshape(-1), starts + codes - dense_count, 1.0)
    sums.append_indicators(level_counts, rows.inverse_order)
    return sums.to_moments(terms, labels, rows.row_counts)


def compute_higher_moments(table: Table, columns: Sequence[str], by: str | None = None) -> ColumnMoments | None:
    """Return four moments and the range of `columns` in each group of `by`, or None if no row is complete."""
    terms = table.get_terms(columns)
    groups = [
        moments
        for label, part in split_by_class(table, by)
        if (moments := _compute_group_moments(RowBlocks(part, terms, columns), terms, label)) is not None
    ]
    return reduce(add, groups) if groups else None


def _compute_group_moments(rows: RowBlocks, terms: tuple[Term, ...], label: Label | None) -> ColumnMoments | None:
    sums = np.zeros((4, len(terms)))
    minima = np.full(len(terms), np.inf)
    maxima = np.full(len(terms), -np.inf)
    shifts = None
    for block in rows:
        values = np.ascontiguousarray(to_matrix(block).T)
        minima = np.minimum(minima, values.min(axis=1))
        maxima = np.maximum(maxima, values.max(axis=1))
        shifts = values.mean(axis=1).clip(minima, maxima) if shifts is None else shifts
        add_powers(values, shifts, sums)
    if shifts is None:
        return None
    offsets = sums[0] / rows.used_count
    _, _, squares, cubes, fourths = shift_power_sums([rows.used_count, *sums], -offsets)
    return ColumnMoments(
        terms=terms,
        labels=(label,),
        bucket_counts=np.array([[float(rows.used_count)]]),
        bucket_means=(shifts + offsets)[None, None],
        squares=squares.clip(0)[None],
        cubes=cubes[None],
        fourths=fourths[None],
        minima=minima[None],
        maxima=maxima[None],
    )


def _read_target(table: Table, target: str, classes: bool) -> tuple[tuple[Term, ...], Array]:
    """Return the target's terms, and for each row its value, or with `classes` the index of its term."""
    if not classes:
        if table.get_kind(target) == "text" and len(table.get_levels(target).labels):
            raise DataError(f"The target {target!r} must be a column of numbers.")
        if (values := table.get_numbers(target)).ndim > 1 and len(table):
            raise DataError(f"The target {target!r} holds vectors where numbers are needed.")
        return (Term(target),), values
    codes, labels = table.get_levels(target)
    if len(labels) > MAX_CLASSES:
        raise LimitError(
            f"The target {target!r} has over {MAX_CLASSES:,} distinct values, too many for classes. Bin it."
        )
    sorted_labels = sorted(labels)
    indices = np.append(get_indices(labels, sorted_labels), -1)[codes]
    return tuple(Term(target, label) for label in sorted_labels), indices


def compute_target_moments(table: Table, columns: tuple[str, ...], target: str, classes: bool = False) -> ColumnMoments:
    """Return the means and squares of `columns`, and their products with `target`, or with `classes` its indicators."""
    terms = table.get_terms(columns)
    target_terms, target_values = _read_target(table, target, classes)
    rows = RowBlocks(table, terms, [*columns, target])
    dense_count = sum(term.level is None for term in terms)
    target_count = len(target_terms)
    width = target_count + PROBE_COUNT  # A column of ones follows these, and gives the features' sums.
    rng = np.random.default_rng(table.partition_index)
    products = np.zeros((len(terms), width + 1))
    squares = np.zeros(len(terms))
    target_shifts, target_sums, target_squares = np.zeros((3, width + 1))
    for block in rows:
        augmented = np.ones((len(block), width + 1))
        values = target_values[block.indices, None]
        augmented[:, :target_count] = values == np.arange(target_count) if classes else values
        augmented[:, target_count:width] = rng.standard_normal((len(block), PROBE_COUNT))
        if rows.used_count == len(block):  # Offsets from the first row stay small, and exactly zero for a constant.
            rows.center[:dense_count] = block.dense[:, 0]
            target_shifts[:width] = augmented[0, :width]
            block.dense[:] -= rows.center[:dense_count, None]
        augmented -= target_shifts
        products += block.tdot(augmented)
        with np.errstate(over="ignore"):
            squares[:dense_count] += np.einsum("ij,ij->i", block.dense, block.dense)
            target_squares += np.einsum("ij,ij->j", augmented, augmented)
        target_sums += augmented.sum(axis=0)
    if not (row_count := rows.used_count):
        return _make_empty_moments(columns, rows.row_counts)
    sums = products[:, -1]
    squares = np.where(rows.inverse_order >= dense_count, sums, squares[rows.inverse_order])
    check_squares(np.append(squares, target_squares[0]), (*terms, target_terms[0]))
    target_means = (target_shifts + target_sums / row_count)[:width]
    is_present = np.append(target_means[:target_count] * row_count > 0.5 if classes else True, [True] * PROBE_COUNT)
    targets = TargetProducts(
        columns=columns,
        terms=tuple(target_terms[j] for j in np.flatnonzero(is_present[:target_count])),
        augmented_means=target_means[is_present],
        augmented_squares=np.maximum(target_squares - target_sums**2 / row_count, 0)[:width][is_present],
        augmented_products=(products[:, :width] - np.outer(sums / row_count, target_sums[:width]))[:, is_present],
    )
    moments = ColumnMoments(
        terms=terms,
        labels=(None,),
        bucket_means=(rows.center[rows.inverse_order] + sums / row_count)[None, None],
        squares=np.maximum(squares - sums**2 / row_count, 0)[None],
        row_counts=rows.row_counts,
        targets=targets,
    )
    return _drop_absent_levels(moments) if dense_count < len(terms) else moments


def _make_empty_moments(columns: tuple[str, ...], tally: RowCounts) -> ColumnMoments:
    targets = TargetProducts(
        columns=columns,
        terms=(),
        augmented_means=np.zeros(PROBE_COUNT),
        augmented_squares=np.zeros(PROBE_COUNT),
        augmented_products=np.zeros((0, PROBE_COUNT)),
    )
    empty = ColumnMoments(terms=(), labels=(), bucket_means=np.zeros((0, 1, 0)), squares=np.zeros((0, 0)))
    return replace(empty, row_counts=tally, targets=targets)
