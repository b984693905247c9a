"""The rows of one analysis: filtered, split into two samples, held out or imputed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from dask_distinf.errors import DataError
from dask_distinf.readers.filters import ALL_ROWS, Filters, evaluate_filters, get_filter_columns
from dask_distinf.summaries.batches import floor_to_batches
from dask_distinf.summaries.folds import Folds
from dask_distinf.summaries.table import Table
from dask_distinf.summaries.terms import Label

WINDOW_COLUMN = "(window)"  # A virtual column: which of two compared samples a row is in.
POSITION_COLUMN = "(position)"  # A virtual column: a row's position in its file.
OVERLAP_MESSAGE = "The baseline and the current window overlap; a row can be in only one."


@dataclass(frozen=True)
class View:
    """A selection and transformation of a table's rows.

    Parameters
    ----------
    samples : tuple of Filters
        The filters of one sample, or those of the baseline and of the current sample.
    holdout : Folds, optional
        The split into training rows (fold 0) and held-out rows (fold 1).
    fold : int
        The fold of `holdout` to select.
    fills : tuple of (str, label)
        The value that replaces a null in each imputed column.
    batch_column : str, optional
        A column whose timestamps become calendar days once the rows are selected.
    """

    samples: tuple[Filters, ...] = (ALL_ROWS,)
    holdout: Folds | None = None
    fold: int = 0
    fills: tuple[tuple[str, Label], ...] = ()
    batch_column: str | None = None

    @property
    def is_empty(self) -> bool:
        return not any(self.samples)

    def get_input_columns(self, columns: Sequence[str]) -> list[str]:
        """Return the stored columns that the view needs to provide `columns`."""
        filter_columns = [name for filters in self.samples for name in get_filter_columns(filters)]
        key_columns = [self.holdout.row_key] if self.holdout and self.holdout.row_key else []
        names = (*columns, *filter_columns, *key_columns)
        return [name for name in names if name not in (WINDOW_COLUMN, POSITION_COLUMN)]

    def select_holdout(self) -> View:
        """Return the view of the held-out rows."""
        return replace(self, fold=1)

    def apply(self, table: Table) -> Table:
        """Return the rows of `table` that the view selects, with nulls filled."""
        if self.samples != (ALL_ROWS,):
            masks = np.array([evaluate_filters(filters, table) for filters in self.samples])
            if len(masks) == 2:
                if masks.all(axis=0).any():
                    raise DataError(OVERLAP_MESSAGE)
                windows = pa.DictionaryArray.from_arrays(masks[1].view(np.int8), ["baseline", "current"])
                table = table.with_columns({WINDOW_COLUMN: windows})
            if not (is_selected := masks.any(axis=0)).all():
                table = table.take(np.flatnonzero(is_selected))
        if self.batch_column:
            table = floor_to_batches(table, self.batch_column)
        if self.holdout:
            folds = self.holdout.assign(table.with_columns({POSITION_COLUMN: table.positions}))
            table = table.take(np.flatnonzero(folds == self.fold))
        return table.fill_missing(dict(self.fills))
