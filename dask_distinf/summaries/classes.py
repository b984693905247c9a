"""A table's complete rows as plain matrices, class by class."""

from collections.abc import Iterator, Sequence

import numpy as np

from dask_distinf.summaries.blocks import Array, Block, RowBlocks
from dask_distinf.summaries.moments_request import assign_cells
from dask_distinf.summaries.table import Table
from dask_distinf.summaries.terms import Label, Term


def to_matrix(block: Block) -> Array:
    """Return a block as a matrix of shape (rows, terms). It is a copy only if there are indicators."""
    return block.to_matrix() if len(block.codes) else block.dense.T


def split_by_class(table: Table, by: str | None) -> Iterator[tuple[Label | None, Table]]:
    """Yield the label and the rows of each class in sorted order. Rows without a class are skipped."""
    if by is None:
        yield None, table
        return
    cells, keys = assign_cells(table, [by])
    for cell, (label,) in enumerate(keys):
        if label is not None:
            yield label, table if len(keys) == 1 else table.take(np.flatnonzero(cells == cell))


def iterate_class_matrices(
    table: Table,
    columns: Sequence[str],
    by: str | None,
    terms: Sequence[Term],
    labels: Sequence[Label | None],
    centers: Array,
) -> Iterator[tuple[int, Array]]:
    """Yield the index of a class in `labels`, and a block of its rows that have `columns`, less its center.

    Each matrix is valid until the next.
    """
    for label, part in split_by_class(table, by):
        if label in labels:
            for block in RowBlocks(part, terms, columns, centers[labels.index(label)]):
                yield labels.index(label), to_matrix(block)
