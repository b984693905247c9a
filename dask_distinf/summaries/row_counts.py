"""`RowCounts`: the numbers of rows that a pass used and omitted."""

import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from dask_distinf.errors import DataError, MissingValuesWarning, format_names
from dask_distinf.storage.saved import saved_keys

NanPolicy = Literal["omit", "raise"]

_MAX_LISTED_COLUMNS = 8


def format_column_counts(counts: Mapping[str, int]) -> str:
    """Return the largest of `counts`, which are by column, as in ``5 in 'a', 2 in 'b'``."""
    text = ", ".join(f"{count:,} in {column!r}" for column, count in Counter(counts).most_common(_MAX_LISTED_COLUMNS))
    return f"{text}, ..." if len(counts) > _MAX_LISTED_COLUMNS else text


@saved_keys("used", "left_out", "missing")
@dataclass(frozen=True)
class RowCounts:
    """The numbers of rows that were used and omitted. Counts add with ``+``.

    Attributes
    ----------
    used : int
        The number of complete rows.
    left_out : int
        The number of rows that were omitted for missing values.
    missing : dict
        The number of missing values in each column that has any.
    """

    used: int = 0
    left_out: int = 0
    missing: dict[str, int] = field(default_factory=dict)

    def __add__(self, other: RowCounts) -> RowCounts:
        missing = dict(Counter(self.missing) + Counter(other.missing))
        return RowCounts(used=self.used + other.used, left_out=self.left_out + other.left_out, missing=missing)

    def __str__(self) -> str:
        text = f"{self.used:,} rows were used"
        if not self.left_out:
            return text
        return f"{text}; {self.left_out:,} were left out for missing values ({format_column_counts(self.missing)})"

    def enforce(self, nan_policy: NanPolicy) -> None:
        """Raise `DataError` if no row was used. Warn of missing values, or raise if `nan_policy` is "raise"."""
        if not self.used and not self.left_out:
            raise DataError("There are no rows (0 samples): the input is empty, or a filter removed them all.")
        if not self.left_out:
            return
        details = format_column_counts(self.missing)
        if not self.used:
            if null_columns := [column for column, count in self.missing.items() if count == self.left_out]:
                names = format_names(null_columns)
                raise DataError(f"No rows are left: every value of {names} is null. Leave that out.")
            raise DataError(f"No rows are left: each of the {self.left_out:,} has a missing value ({details}).")
        if nan_policy == "raise":
            raise DataError(
                f"{self.left_out:,} rows have missing values (NaN or null: {details}), and nan_policy is 'raise'."
            )
        warnings.warn(f"{self}.", MissingValuesWarning, stacklevel=4)
