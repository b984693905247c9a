"""Random folds that depend on a row's key or position, never on its other values."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dask_distinf.errors import DataError
from dask_distinf.summaries.keys import hash_integers
from dask_distinf.summaries.table import Table

FOLD = "(fold)"  # The column name under which `Moments` are grouped by fold.


def draw_uniform(table: Table, row_key: str | None, seed: int) -> NDArray[np.float64]:
    """Return a number in [0, 1) for each row, from `seed` and its `row_key`, or else its partition and position."""
    if row_key is None:
        hashes = hash_integers(table.positions + (table.partition_index << 40))
    elif table.get_missing_mask(row_key).any():
        raise DataError(f"The row_key column {row_key!r} has missing values; every row needs a key.")
    else:
        hashes = table.hash_keys(row_key)
    salt = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    return (hash_integers(hashes ^ salt) >> np.uint64(11)) / 2.0**53


@dataclass(frozen=True)
class Folds:
    """A random assignment of rows to folds 0, 1, ...

    Parameters
    ----------
    fractions : tuple of float
        The folds' expected sizes are proportional to these.
    row_key : str, optional
        The column whose hash decides a row's fold. By default its position does.
    seed : int
    """

    fractions: tuple[float, ...]
    row_key: str | None = None
    seed: int = 0

    def assign(self, table: Table) -> NDArray[np.intp]:
        """Return the fold of each row of `table`."""
        bounds = np.cumsum(self.fractions[:-1]) / sum(self.fractions)
        return bounds.searchsorted(draw_uniform(table, self.row_key, self.seed), side="right")
