"""What `divide_and_conquer` runs on a partition's complete rows: a built-in estimator, or the user's function."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dask_distinf.errors import DataError, ParameterError, format_names
from dask_distinf.readers.column_types import decode_text
from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.table import Table
from dask_distinf.summaries.terms import get_indices, get_term_names


class NamedEstimate(NamedTuple):
    """A name and a value for each parameter."""

    names: tuple[str, ...]
    values: Array


type LocalEstimator = Callable[[Table], NamedEstimate]


def reorder_values(names: tuple[str, ...], values: Array, *, expected_names: tuple[str, ...]) -> Array:
    """Return `values`, which are in the order of `names`, in the order of `expected_names`."""
    if names == expected_names:
        return values
    if mismatched := set(names) ^ set(expected_names):
        raise DataError(f"The estimator returned {format_names(sorted(mismatched))} on some partitions only.")
    return values[get_indices(expected_names, names)]


def make_local_estimator(
    estimator: str | Callable[..., Any], features: Sequence[str], target: str | None, *, as_frame: bool
) -> LocalEstimator:
    """Return `estimator` as a function of a table. Unless `as_frame`, the user's function receives arrays."""
    if callable(estimator):
        return partial(_call_user_function, function=estimator, features=features, target=target, as_frame=as_frame)
    if target is None:
        return partial(_estimate_medians, features=features)
    if len(features) != 2:
        raise ParameterError(f"estimator='maximum_score' needs exactly two features, not {format_names(features)}.")
    return partial(estimate_maximum_score, features=features, target=target)


def _call_user_function(
    table: Table, function: Callable[..., Any], features: Sequence[str], target: str | None, as_frame: bool
) -> NamedEstimate:
    def get_column(name: str) -> Any:
        return (
            table.get_numbers(name)
            if table.get_kind(name) == "numbers"
            else decode_text(table.get_arrow(name)).to_pandas()
        )

    # These are copies, since the function may modify its arguments.
    arguments: list[Any] = [pd.DataFrame({name: get_column(name) for name in features}, copy=True)]
    if target:
        arguments.append(pd.Series(get_column(target), name=target, copy=True))
    if not as_frame:
        arguments = [argument.to_numpy(copy=True) for argument in arguments]
    return _convert_result(function(*arguments))


def _convert_result(result: Any) -> NamedEstimate:
    if isinstance(result, Mapping):
        result = pd.Series(result)
    try:
        values = np.asarray(result, dtype=float)
    except TypeError, ValueError:
        raise DataError(f"The estimator must return numbers, and returned a {type(result).__name__}.") from None
    default_names = range(values.size) if values.ndim else ["estimate"]
    names = tuple(map(str, result.index if isinstance(result, pd.Series) else default_names))
    if values.ndim > 1 or not 0 < values.size == len(set(names)):
        raise DataError("The estimator must return a number, or a vector whose entries have distinct names.")
    if not np.isfinite(values).all():
        raise DataError(f"The estimator returned no finite value for {names[np.isfinite(values).argmin()]!r}.")
    return NamedEstimate(names, values.ravel())


def _require_kinds(table: Table, columns: Sequence[str], kinds: Sequence[str], estimator: str) -> None:
    if invalid_columns := [name for name in columns if table.get_kind(name) not in kinds]:
        raise ParameterError(
            f"estimator={estimator!r} needs columns of numbers, unlike {format_names(invalid_columns)}."
        )


def _estimate_medians(table: Table, features: Sequence[str]) -> NamedEstimate:
    _require_kinds(table, features, ("numbers", "vectors"), estimator="median")
    columns = (values for name in features for values in table.get_numbers(name).reshape(len(table), -1).T)
    medians = np.array([_compute_median(values) for values in columns])
    return NamedEstimate(tuple(get_term_names(table.get_terms(features))), medians)


def _compute_median(values: Array) -> float:
    """Partition at one index. `np.median` partitions at three, which is several times slower."""
    middle = len(values) // 2
    partitioned = np.partition(values, middle)
    upper = float(partitioned[middle])
    return upper if len(values) % 2 else (float(partitioned[:middle].max()) + upper) / 2


def estimate_maximum_score(table: Table, features: Sequence[str], target: str) -> NamedEstimate:
    """Return the exact maximizer of Manski's score, which changes only at the slopes where a row's sign flips."""
    _require_kinds(table, [*features, target], ("numbers",), estimator="maximum_score")
    first, second, y = (table.get_numbers(name).astype(float) for name in (*features, target))
    if ((y != 0) & (y != 1)).any():
        raise ParameterError(f"estimator='maximum_score' needs a target of zeros and ones, unlike {target!r}.")
    can_flip = second != 0
    breakpoints, breakpoint_indices = np.unique(-first[can_flip] / second[can_flip], return_inverse=True)
    if len(breakpoints) < 2:
        raise DataError("Its rows do not bound the coefficient.")
    scores = np.bincount(breakpoint_indices, (np.sign(second) * (2 * y - 1))[can_flip]).cumsum()[:-1]
    maximizers = np.flatnonzero(scores == scores.max())
    midpoints = (breakpoints[maximizers] + breakpoints[maximizers + 1]) / 2
    return NamedEstimate((features[1],), np.median(midpoints, keepdims=True))
