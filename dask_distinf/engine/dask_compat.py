"""Every use of Dask's private attributes and expression classes.

If a release of Dask changes them, each function falls back to the answer that is slower or refuses the input, never
to one that reads other rows. The canary tests in tests/engine/test_dask_compat.py then fail.
"""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, NamedTuple

import dask
from dask import is_dask_collection
from dask.core import flatten
from dask.utils import key_split

from dask_distinf.engine.graph import TaskGraph

_UNORDERED_SHUFFLE = re.compile(r"diskshuffle|p2p|shuffle-transfer|hash-?join", re.IGNORECASE)
_ORDERED_SHUFFLES = {"SimpleShuffle", "TaskShuffle"}

# Expressions whose output rows do not depend on how the input rows are partitioned. So a frame made of them alone has
# the same rows whichever columns are read and whether or not Dask merges its files.
_PARTITION_INVARIANT = {
    "IO", "Literal", "Projection", "Filter", "Query", "Eval", "Assign", "Drop", "Binop", "Unaryop", "UFuncElemwise",
    "AsType", "ArrowStringConversion", "RenameFrame", "RenameSeries", "ToFrame", "DropnaFrame", "DropnaSeries",
    "Fillna", "Replace", "IsNa", "NotNull", "Isin", "Between", "Clip", "Round", "Abs", "Where", "Mask", "CaseWhen",
    "ToNumeric", "ToDatetime", "PropertyMap", "FunctionMap", "Categorize", "GetDummies", "Mean", "Sum", "Min", "Max",
}  # fmt: skip

_config_lock = threading.RLock()


def _fall_back_to[**P, R](default: Callable[[], Any]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make a function return ``default()`` if Dask's internals are not as it expects."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> R:
            try:
                return function(*args, **kwargs)
            except AttributeError, LookupError, ImportError:
                return default()

        return guarded

    return decorate


def is_array(collection: Any) -> bool:
    """Return whether a Dask collection is an array, without importing `dask.array`."""
    return hasattr(type(collection), "chunks")


def _get_class_names(expression: Any) -> set[str]:
    return {cls.__name__ for cls in type(expression).__mro__ if cls.__module__.startswith("dask.")}


@contextmanager
def _set_file_merging(merges_files: bool) -> Iterator[None]:
    """Keep Dask's optimizer from merging files of which few columns are read, unless `merges_files`."""
    with _config_lock, dask.config.set({} if merges_files else {"optimization.tune.active": False}):  # Process-wide.
        yield


def get_task_graph(collection: Any, *, merges_files: bool) -> TaskGraph:
    """Return the optimized graph of a Dask array or frame. With `merges_files` it is that of `compute()`."""
    with _set_file_merging(merges_files):
        if is_array(collection):
            keys = list(flatten(collection.__dask_keys__()))
            return TaskGraph(dict(collection.__dask_optimize__(collection.__dask_graph__(), keys)), keys)
        expression = collection.expr.optimize()
        return TaskGraph(dict(expression.__dask_graph__()), list(expression.__dask_keys__()))


def get_meta(frame: Any) -> Any:
    """Return the empty pandas object with the columns, dtypes and index of a Dask frame."""
    return frame._meta


@_fall_back_to(lambda: False)
def is_partition_invariant(frame: Any) -> bool:
    """Return whether the rows of a Dask frame are known not to depend on how Dask partitions its input."""
    return all(_get_class_names(step) & _PARTITION_INVARIANT for step in frame.expr.walk())


class ReadPlan(NamedTuple):
    """How Dask will compute a frame: its partition count, and that of each read whose files it merges."""

    partition_count: int
    merged_reads: frozenset[int]


def get_read_plan(frame: Any, *, merges_files: bool) -> ReadPlan:
    """Return the plan of a Dask frame. With `merges_files` it is that of `compute()`."""
    with _set_file_merging(merges_files):
        expression = frame.expr.optimize(fuse=False)
    merged_reads = [step.npartitions for step in expression.walk() if "FusedIO" in _get_class_names(step)]
    return ReadPlan(expression.npartitions, frozenset(merged_reads))


@_fall_back_to(lambda: {object()})
def find_unordered_shuffles(data: Any) -> set[object]:
    """Return an identifier of each shuffle behind `data` that orders rows differently each time it runs.

    If the expression cannot be inspected, the result is not empty and equals no other.
    """
    if not is_dask_collection(data):
        return set()
    if is_array(data):
        is_unordered = any(_UNORDERED_SHUFFLE.search(key_split(key)) for key in data.__dask_graph__())
        return {data.name} if is_unordered else set()
    return {step._name for step in data.expr.lower_completely().walk() if _is_unordered_shuffle(step)}


def _is_unordered_shuffle(expression: Any) -> bool:
    """A shuffle of an unknown kind counts as unordered."""
    name = type(expression).__name__
    return bool(_UNORDERED_SHUFFLE.search(name)) or (name.endswith("Shuffle") and name not in _ORDERED_SHUFFLES)


def _get_unmodified_read(frame: Any) -> Any:
    """Return the expression below any column selections, or None if it keeps only some of its partitions."""
    expression = frame.expr
    while type(expression).__name__ == "Projection":
        expression = expression.frame
    return None if getattr(expression, "_filtered", True) else expression


class FromMapCall(NamedTuple):
    function: Any
    items: list[Any]


@_fall_back_to(lambda: None)
def get_from_map_call(frame: Any) -> FromMapCall | None:
    """Return the arguments of `dd.from_map`, if `frame` is its result but for a selection of columns."""
    expression = _get_unmodified_read(frame)
    if not type(expression).__name__.startswith("FromMap"):
        return None
    return FromMapCall(expression.operand("func"), list(expression.operand("iterables")[0]))


class ParquetRead(NamedTuple):
    """A file system, and for each partition its file's path and its row groups, or None for all of them."""

    fs: Any
    parts: list[tuple[str, tuple[int, ...] | None]]


@_fall_back_to(lambda: None)
def get_parquet_read(frame: Any) -> ParquetRead | None:
    """Return what `dd.read_parquet` reads, if `frame` is its result but for a selection of columns.

    The result is None if there are filters, Hive keys, options of the engine, or several files in a partition.
    """
    expression = _get_unmodified_read(frame)
    if type(expression).__name__ != "ReadParquetFSSpec" or expression.operand("filters") or expression._plan["empty"]:
        return None
    if expression.operand("engine") != "pyarrow" or expression.operand("kwargs").keys() - {"dtype_backend"}:
        return None
    parts = expression._plan["parts"]
    if not all(isinstance(part, dict) and not part["piece"][2] for part in parts):
        return None
    return ParquetRead(
        fs=expression._dataset_info["fs"],
        parts=[
            (path, tuple(row_groups) if row_groups and None not in row_groups else None)
            for path, row_groups, _ in (part["piece"] for part in parts)
        ],
    )
