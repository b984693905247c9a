"""The exception and warning classes. Every error that a user can cause derives from `DistInfError`."""

from collections.abc import Iterable
from difflib import get_close_matches


class DistInfError(Exception):
    """Base of every error that a user's data, options or files can cause."""


class DataError(DistInfError, ValueError):
    """The rows cannot be read, or are not suitable for the method."""


class ParameterError(DistInfError, ValueError):
    """An option is invalid, or conflicts with another."""


class LayoutError(DataError):
    """A protocol needs randomly partitioned rows, and these are not."""


class EmptyGroupError(DataError):
    """One of the groups that a test compares has no rows.

    Parameters
    ----------
    message : str
    nonempty_labels : iterable
        The labels of the groups that have rows.
    """

    def __init__(self, message: str, nonempty_labels: Iterable[object] = ()) -> None:
        super().__init__(message)
        self.nonempty_labels = tuple(nonempty_labels)


class LimitError(DistInfError, ValueError):
    """The request exceeds a stated limit."""


class StorageError(DistInfError, OSError):
    """A file cannot be listed, read, parsed or written."""


class JobError(DistInfError, ValueError):
    """A job file is invalid."""


class MissingValuesWarning(UserWarning):
    """Rows with missing values were left out of a fit, or got a null prediction."""


class UnseenLevelsWarning(UserWarning):
    """Rows to predict have a level that the fit did not see."""


class SeparationWarning(UserWarning):
    """Some rows are predicted perfectly, so that some intervals are one-sided."""


class ExcludedFeaturesWarning(UserWarning):
    """Constant or collinear features were excluded from a fit."""


def suggest_name(name: object, valid_names: Iterable[str]) -> str:
    """Return a sentence that offers the valid name nearest to `name`, or else lists the valid names."""
    valid_names = list(valid_names)
    names_by_folded = {valid.casefold(): valid for valid in valid_names}
    if matches := get_close_matches(str(name).casefold(), names_by_folded, n=1):
        return f"Did you mean {names_by_folded[matches[0]]!r}?"
    return f"The choices are {format_names(valid_names)}."


def format_names(names: Iterable[object], max_count: int = 8) -> str:
    """Return the first `max_count` of `names` in quotes, and the number of the others."""
    names = list(names)
    text = ", ".join(map(repr, names[:max_count]))
    return text if len(names) <= max_count else f"{text} and {len(names) - max_count:,} more"


def require_columns(required: Iterable[str], available: Iterable[str]) -> None:
    """Raise `DataError` for the first of the `required` columns that is not `available`."""
    available = dict.fromkeys(available)
    for name in required:
        if name not in available:
            raise DataError(f"There is no column {name!r}. {suggest_name(name, available)}")
