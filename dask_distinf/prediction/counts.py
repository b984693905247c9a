"""The counts of rows that had an unseen level or got a null prediction."""

import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dask_distinf.errors import MissingValuesWarning, UnseenLevelsWarning
from dask_distinf.summaries.row_counts import format_column_counts

_PACKAGE_PREFIXES = (f"{Path(__file__).parents[1]}/",)


@dataclass(frozen=True)
class PredictionCounts:
    """What happened to the rows of a prediction. Counts add with ``+``, and `str` gives a sentence.

    Attributes
    ----------
    row_count : int
        All rows.
    null_count : int
        The rows whose prediction is null.
    unseen_count : int
        The rows with a level, or a group, that the fit did not see.
    unseen_by_column : dict
        The number of those rows by column.
    """

    row_count: int = 0
    null_count: int = 0
    unseen_count: int = 0
    unseen_by_column: dict[str, int] = field(default_factory=dict)

    @classmethod
    def from_predictions(
        cls, predictions: NDArray[Any], unseen_masks: Mapping[str, NDArray[np.bool_]]
    ) -> PredictionCounts:
        """Count the nulls in `predictions`, and the rows that each column's mask in `unseen_masks` marks."""
        return cls(
            row_count=len(predictions),
            null_count=int(np.count_nonzero(pd.isna(predictions if predictions.ndim == 1 else predictions[:, 0]))),
            unseen_count=int(np.count_nonzero(np.logical_or.reduce(list(unseen_masks.values())))),
            unseen_by_column={name: int(mask.sum()) for name, mask in unseen_masks.items() if mask.any()},
        )

    def __add__(self, other: PredictionCounts) -> PredictionCounts:
        return PredictionCounts(
            row_count=self.row_count + other.row_count,
            null_count=self.null_count + other.null_count,
            unseen_count=self.unseen_count + other.unseen_count,
            unseen_by_column=dict(Counter(self.unseen_by_column) + Counter(other.unseen_by_column)),
        )

    def __str__(self) -> str:
        columns = f" ({format_column_counts(self.unseen_by_column)})" if self.unseen_count else ""
        return (
            f"Of {self.row_count:,} rows, {self.unseen_count:,} had a level that the fit did not see{columns}, "
            f"and {self.null_count:,} got a null prediction."
        )

    def warn(self) -> None:
        """Warn of unseen levels and of null predictions, with their counts."""
        if self.unseen_count:
            message = (
                f"{self.unseen_count:,} of {self.row_count:,} rows have a level that the fit did not see "
                f"({format_column_counts(self.unseen_by_column)})."
            )
            warnings.warn(message, UnseenLevelsWarning, skip_file_prefixes=_PACKAGE_PREFIXES)
        if self.null_count:
            message = f"{self.null_count:,} of {self.row_count:,} rows got a null prediction."
            warnings.warn(message, MissingValuesWarning, skip_file_prefixes=_PACKAGE_PREFIXES)

    def warn_for_partition(self) -> None:
        """Warn without the counts, so that Python shows each message once and not for every partition."""
        advice = "count_predictions(X) gives their number."
        for column in self.unseen_by_column:
            message = f"Some rows have a level of {column!r} that the fit did not see. {advice}"
            warnings.warn(message, UnseenLevelsWarning, stacklevel=1)
        if self.null_count:
            warnings.warn(f"Some rows got a null prediction. {advice}", MissingValuesWarning, stacklevel=1)
