"""The rounds of a submatrix search. Partitions send only their few best rows for each set of columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dask_distinf.engine.dataset import Dataset
from dask_distinf.engine.reduction import Reduction
from dask_distinf.summaries.blocks import Array, RowBlocks
from dask_distinf.summaries.table import Table
from dask_distinf.summaries.terms import Label, Term

_ROW_INDEX_BITS = 40  # A row's id is its partition's index, and then its index in that partition.
_CELLS_PER_CHUNK = 2**20


class Cells(NamedTuple):
    """The matrix: `(term - center) * unit`, on the rows that have its terms and the columns `required_columns`."""

    terms: tuple[Term, ...]
    required_columns: tuple[str, ...]
    center: Array
    unit: Array


@dataclass(frozen=True)
class TopRows:
    """For each set of columns, the `row_count` rows with the highest sums over it, in descending order.

    Ties go to the earlier row. `values` holds all cells of those rows, or has no columns.
    """

    row_count: int
    sums: Array
    ids: Array
    values: Array

    def __add__(self, other: TopRows) -> TopRows:
        sums, ids, values = (np.concatenate([getattr(self, name), getattr(other, name)], axis=1) for name in _FIELDS)
        indices = np.arange(len(sums))[:, None], np.argsort(-sums, axis=1, kind="stable")[:, : self.row_count]
        return TopRows(self.row_count, sums[indices], ids[indices], values[indices])


_FIELDS = ("sums", "ids", "values")


def _find_largest(sums: Array, row_count: int) -> Array:
    """Return, for each row of `sums`, the sorted indices of its `row_count` highest entries."""
    if sums.shape[1] <= row_count:
        return np.broadcast_to(np.arange(sums.shape[1]), sums.shape)
    threshold = np.partition(sums, -row_count, axis=1)[:, [-row_count]]
    is_chosen = sums >= threshold
    if np.count_nonzero(is_chosen) > row_count * len(sums):
        is_tied = sums == threshold
        is_chosen &= ~is_tied | (is_tied.cumsum(axis=1) <= row_count - (sums > threshold).sum(axis=1, keepdims=True))
    return np.flatnonzero(is_chosen).reshape(-1, row_count) % sums.shape[1]


def _make_empty_top_rows(count: int, row_count: int) -> TopRows:
    return TopRows(row_count, np.zeros((count, 0)), np.zeros((count, 0), dtype=np.int64), np.zeros((count, 0, 0)))


def _find_top_rows(table: Table, cells: Cells, sets: Array, row_count: int) -> TopRows:
    """Return the top rows by their indices in `table`, without values. Only the columns in `sets` are read.

    No sum is left to BLAS, whose rounding depends on a row's position and would break ties.
    """
    used, sets = np.unique(sets, return_inverse=True)
    rows = RowBlocks(table, [cells.terms[j] for j in used], cells.required_columns, cells.center[used])
    unit = cells.unit[used]
    top_rows = _make_empty_top_rows(len(sets), row_count)
    if len(sets) == 1:  # The usual case, in which all sums fit in memory at once.
        all_sums = np.full((1, len(table)), -np.inf)
        for block in rows:
            all_sums[0, block.indices] = np.einsum("j,ji->i", unit, block.dense)
        indices = _find_largest(all_sums, min(row_count, rows.used_count)) if rows.used_count else top_rows.ids
        return top_rows + TopRows(row_count, all_sums[0, indices], indices, np.zeros((*indices.shape, 0)))
    for block in rows:
        matrix = block.dense * unit[:, None]
        sums = []
        top_indices = []
        for chunk in np.array_split(sets, min(-(-sets.size * len(block) // _CELLS_PER_CHUNK), len(sets))):
            all_sums = matrix[chunk.T].sum(axis=0)
            top_indices.append(_find_largest(all_sums, row_count))
            sums.append(np.take_along_axis(all_sums, top_indices[-1], axis=1))
        indices = np.concatenate(top_indices)
        top_rows += TopRows(row_count, np.concatenate(sums), block.indices[indices], np.zeros((*indices.shape, 0)))
    return top_rows


def _map_top_rows(
    table: Table, cells: Cells, sets: Array, row_count: int, with_values: bool
) -> tuple[TopRows, list[int]]:
    top_rows = _find_top_rows(table, cells, sets, row_count)
    values = np.zeros((top_rows.ids.size, len(cells.terms) if with_values else 0))
    if with_values:
        for block in RowBlocks(table.take(top_rows.ids.ravel()), cells.terms, center=cells.center):
            values[block.indices] = block.dense.T * cells.unit
    values = values.reshape(*top_rows.ids.shape, values.shape[1])
    return TopRows(row_count, top_rows.sums, top_rows.ids + (table.partition_index << _ROW_INDEX_BITS), values), [
        len(table)
    ]


def get_local_indices(table: Table, ids: Array) -> Array:
    """Return the index in `table` of each of the rows `ids` that is in this partition."""
    return ids[ids >> _ROW_INDEX_BITS == table.partition_index] % 2**_ROW_INDEX_BITS


def _read_row_keys(table: Table, ids: Array, row_key: str) -> list[Label | None]:
    codes, labels = table.take(get_local_indices(table, ids)).get_levels(row_key)
    return [labels[code] if code >= 0 else None for code in codes]


class RemoteMatrix:
    """The `cells` of a dataset's `columns`, which the client queries in rounds."""

    def __init__(self, dataset: Dataset, columns: Sequence[str], cells: Cells) -> None:
        self._dataset = dataset
        self._columns = columns
        self.cells = cells
        self._partition_sizes: list[int] = []

    def find_top_rows(self, sets: Array, row_count: int, *, with_values: bool) -> TopRows:
        """Run one round. `sets` has a row of sorted column indices for each set."""
        top_rows, self._partition_sizes = self._dataset.run(
            Reduction(self._columns, _map_top_rows, broadcast=(self.cells, sets, row_count, with_values))
        )
        return top_rows

    def get_row_labels(self, ids: Array, row_key: str | None) -> list[Label | None]:
        """Return, for sorted `ids`, each row's position among all rows, or else its key, which takes a round."""
        if row_key is not None:
            return self._dataset.run(Reduction([row_key], _read_row_keys, broadcast=(ids, row_key)))
        return (np.cumsum([0, *self._partition_sizes])[ids >> _ROW_INDEX_BITS] + ids % 2**_ROW_INDEX_BITS).tolist()
