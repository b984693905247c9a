"""Canaries: each fails if a release of Dask changes an internal that `dask_compat` relies on."""

import dask.dataframe as dd
import pytest
from dask.dataframe.dask_expr._expr import Expr

import dask_distinf as di
from dask_distinf.engine import dask_compat


def test_unmodified_reads_are_recognized(parquet_directory):
    assert len(dask_compat.get_from_map_call(di.read_parquet(parquet_directory)[["x0"]]).items) == 12
    path, row_groups = dask_compat.get_parquet_read(dd.read_parquet(parquet_directory)[["x0"]]).parts[0]
    assert (path, row_groups) == (f"{parquet_directory}/part-0.parquet", None)
    assert dask_compat.get_parquet_read(dd.read_parquet(parquet_directory) + 1) is None


def test_file_merging_can_be_seen_and_turned_off(parquet_directory):
    frame = dd.read_parquet(parquet_directory, columns=["x0"]) + 1
    assert dask_compat.get_read_plan(frame, merges_files=True) == (3, {3})
    assert dask_compat.get_read_plan(frame, merges_files=False) == (12, set())


def test_every_partition_invariant_expression_exists():
    def list_subclass_names(cls):
        return {cls.__name__}.union(*map(list_subclass_names, cls.__subclasses__()))

    assert list_subclass_names(Expr) >= dask_compat._PARTITION_INVARIANT


@pytest.mark.parametrize(("method", "is_unordered"), [("disk", True), ("p2p", True), ("tasks", False)])
def test_unordered_shuffles_are_recognized(parquet_directory, method, is_unordered):
    shuffled = dd.read_parquet(parquet_directory).shuffle("x1", shuffle_method=method)
    assert bool(dask_compat.find_unordered_shuffles(shuffled)) == is_unordered


def test_changed_internals_fail_closed(parquet_directory, monkeypatch):
    frame = dd.read_parquet(parquet_directory)
    X = frame[["x0"]]
    y = frame.y
    monkeypatch.setattr(Expr, "walk", property(lambda self: object().walk))
    assert not dask_compat.is_partition_invariant(X)
    with pytest.raises(di.DataError, match="may not match"):
        di.GLM().fit(X, y)
