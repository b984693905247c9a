"""Dask DataFrames and arrays as a source.

Dask's optimizer merges the files of a frame of which few columns are read. That changes the rows of a sample, a split
or a `map_partitions` that depends on its partition. So a frame with any such step is computed by the very plan of its
`compute()`. Any other frame keeps the partitions that the user sees, and only the columns of a pass are read.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa

from dask_distinf.engine.dask_compat import (
    find_unordered_shuffles,
    get_meta,
    get_read_plan,
    get_task_graph,
    is_partition_invariant,
)
from dask_distinf.engine.graph import TaskGraph, map_outputs
from dask_distinf.engine.graph_sources import GraphSource
from dask_distinf.engine.reduction import Reduction
from dask_distinf.engine.scheduling import OpaqueFunction
from dask_distinf.engine.target_alignment import ALIGNMENT_ADVICE, join_target, make_shuffle_error
from dask_distinf.errors import DataError
from dask_distinf.storage.redaction import redact_credentials
from dask_distinf.summaries.table import Table


def _select_columns(X: dd.DataFrame, columns: Sequence[str]) -> dd.DataFrame:
    """Return `X` with only `columns`, so that no others are read; or all of `X`, where Dask cannot drop them."""
    requested = set(columns)
    labels = [label for label in X.columns if str(label) in requested] or [X.columns[0]]
    if len(labels) == len(X.columns):
        return X
    try:
        X[labels].simplify()
    except ValueError:  # Dask pushes the selection through `frame - pandas_series`, as scalers write, and then fails.
        return X
    return X[labels]


def _merge_column_chunks(X: da.Array) -> da.Array:
    return X if X.numblocks[1] == 1 else X.rechunk({1: -1})


def _map_frames(function: Callable[..., Any], *frames: Any) -> dd.Series:
    """Return the lazy ``function(*partitions, index)`` of frames that Dask computes together."""
    return dd.map_partitions(OpaqueFunction(function), *frames, meta=pd.Series(dtype=object), enforce_metadata=False)


def _map_table(*arguments: Any, function: Callable[[Table], Any], target: str | None, numeric: list[str]) -> Any:
    X, *y, partition_index = arguments
    table = join_target(X, y[0] if y else None, target, partition_index)
    for name in numeric:
        if table.get_kind(name) == "text":
            raise DataError(f"Column {name!r} should hold numbers, but holds text in partition {partition_index}.")
    return function(table)


class CollectionSource(GraphSource):
    """The partitions of `X`. If `y` is passed separately, it is the column `target`."""

    def __init__(self, X: dd.DataFrame | da.Array, y: Any = None, target: str | None = None) -> None:
        self._X = _merge_column_chunks(X) if isinstance(X, da.Array) else X
        self._target = target
        self._is_invariant = isinstance(X, da.Array) or is_partition_invariant(X)
        self._plan = None if self._is_invariant else get_read_plan(X, merges_files=True)
        self._merges_files = self._plan is not None and self._plan != get_read_plan(X, merges_files=False)
        self._computes_jointly = isinstance(X, dd.DataFrame)  # Whether X and y are one Dask expression.
        self._y = None if y is None else self._align_target(y)

    @property
    def partition_count(self) -> int:
        return self._X.npartitions if self._plan is None else self._plan.partition_count

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not (isinstance(error, pa.ArrowException) or type(error) in (KeyError, OSError, FileNotFoundError)):
                raise
            advice = "If a file is at fault, dask_distinf.read_parquet names it."
            raise DataError(redact_credentials(f"A partition could not be computed: {error!r}. {advice}")) from error

    def build_graph(self, columns: Sequence[str], function: Callable[[Table], Any]) -> TaskGraph:
        X = self._X
        y = [self._y] if self._target in columns else []
        numeric = []
        if isinstance(X, dd.DataFrame):
            X = _select_columns(X, columns) if self._is_invariant else X
            requested = set(columns)
            numeric = [str(name) for name, dtype in X.dtypes.items() if dtype.kind in "fiu" and str(name) in requested]
        map_table = partial(_map_table, function=function, target=self._target, numeric=numeric)
        if isinstance(X, dd.DataFrame) and (self._computes_jointly or not y):
            return get_task_graph(_map_frames(map_table, X, *y), merges_files=self._merges_files)
        target_graphs = [get_task_graph(values, merges_files=False) for values in y]
        return map_outputs("partition", map_table, get_task_graph(X, merges_files=self._merges_files), *target_graphs)

    def _align_target(self, y: Any) -> dd.Series | da.Array:
        """Return `y` with a partition for each of `X`."""
        X = self._X
        if isinstance(y, dd.Series) and isinstance(X, dd.DataFrame):
            return self._align_series(X, y)
        self._computes_jointly = False
        if isinstance(y, dd.Series) or (isinstance(y, da.Array) and np.isnan(y.shape[0])):
            _require_partition_count(self.partition_count, y)
            return y
        sizes = self._count_rows()
        if sum(sizes) != len(y):
            raise DataError(f"X has {sum(sizes):,} rows and y has {len(y):,}, so they cannot be paired.")
        if isinstance(y, pd.Series) and isinstance(X, dd.DataFrame):
            bounds = list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))
            return dd.from_map(lambda bound: y.iloc[slice(*bound)], bounds, meta=y.iloc[:0])
        if isinstance(y, da.Array):
            return y.rechunk((sizes,))
        return da.from_array(np.asarray(y), chunks=(sizes,), name=False)

    def _align_series(self, X: dd.DataFrame, y: dd.Series) -> dd.Series:
        if y.known_divisions and X.known_divisions and y.divisions != X.divisions:
            if (y.divisions[0], y.divisions[-1]) != (X.divisions[0], X.divisions[-1]):
                raise DataError("The indexes of X and y start or end differently, so their rows cannot be paired.")
            y = y.repartition(divisions=X.divisions)
        _require_partition_count(X.npartitions, y)
        if self._merges_files and get_read_plan(_map_frames(len, X, y), merges_files=True) != self._plan:
            # Reading y too would change how the files of X are merged, and so perhaps its rows.
            if find_unordered_shuffles(X):
                raise make_shuffle_error()
            self._computes_jointly = False
            return y.repartition(npartitions=self.partition_count)
        return y

    def _count_rows(self) -> tuple[int, ...]:
        if isinstance(self._X, da.Array) and not np.isnan(self._X.shape[0]):
            return self._X.chunks[0]
        return tuple(self.execute(Reduction((), lambda table: [len(table)])))


def _require_partition_count(expected: int, y: dd.Series | da.Array) -> None:
    if y.npartitions != expected:
        raise DataError(
            f"X has {expected} partitions and y has {y.npartitions}, so their rows cannot be paired. {ALIGNMENT_ADVICE}"
        )


def map_rows(X: dd.DataFrame | da.Array, columns: list[str], function: Any, meta: pd.Series | pd.DataFrame) -> Any:
    """Lazily apply `function`, which maps a partition to an array with a row for each row, and needs only `columns`."""
    if isinstance(X, da.Array):
        X = _merge_column_chunks(X)
        empty = function(np.zeros((0, X.shape[1])))
        chunks = (X.chunks[0], *((size,) for size in empty.shape[1:]))
        return X.map_blocks(function, chunks=chunks, drop_axis=1 if empty.ndim == 1 else None, meta=empty)
    meta = meta.set_axis(get_meta(X).index)
    X = _select_columns(X, columns) if is_partition_invariant(X) else X
    return X.map_partitions(_map_to_pandas, function, meta, meta=meta, enforce_metadata=False)


def _map_to_pandas(partition: pd.DataFrame, function: Any, meta: pd.Series | pd.DataFrame) -> pd.Series | pd.DataFrame:
    if isinstance(meta, pd.Series):
        return pd.Series(function(partition), index=partition.index, name=meta.name, dtype=meta.dtype)
    return pd.DataFrame(function(partition), index=partition.index, columns=meta.columns)
