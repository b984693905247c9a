import pickle
import uuid

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import dask_distinf as di
from dask_distinf.engine.inputs import to_dataset
from dask_distinf.engine.reduction import Reduction
from dask_distinf.summaries.moments_request import MomentsRequest
from support.layouts import split_evenly, write_files
from support.methods import make_rows


def make_logged_dataset(log_directory, sizes):
    """Return a dataset that creates a file for each read of a partition, so that other processes' reads count too."""

    def read_partition(index):
        (log_directory / uuid.uuid4().hex).touch()
        return pd.DataFrame({"x": np.full(sizes[index], float(index)), "site": float(index % 2)})

    meta = pd.DataFrame({"x": [0.0], "site": 1.0}).iloc[:0]
    return to_dataset(dd.from_map(read_partition, range(len(sizes)), meta=meta))[0]


def count_reads_in_three_passes(log_directory, sizes):
    dataset = make_logged_dataset(log_directory, sizes)
    with dataset.cache_partitions(["x"]) as cached:
        for _ in range(3):
            actual = cached.run(Reduction(["x"], lambda table: [(table.partition_index, table.get_numbers("x")[0])]))
            assert actual == [(index, index) for index in range(len(sizes))]
    assert dataset.communication.rounds == 3
    return len(list(log_directory.iterdir()))


@pytest.mark.parametrize(("memory_budget", "read_count"), [(None, 12), ("60kB", 9 + 3 * 3), ("1kB", 36), (0, 36)])
def test_partitions_that_fit_are_read_once(tmp_path, any_scheduler, memory_budget, read_count):
    with dask.config.set({"distinf.hold": memory_budget}):
        assert count_reads_in_three_passes(tmp_path, [1000, 100, 100, 100] * 3) == read_count


def test_batched_partitions_are_cached(tmp_path, any_scheduler, monkeypatch):
    monkeypatch.setattr("dask_distinf.engine.graph._MIN_TASKS", 2)
    monkeypatch.setattr("dask_distinf.engine.graph._MIN_TASKS_PER_THREAD", 0)
    assert count_reads_in_three_passes(tmp_path, [5] * 43) == 43


def test_regrouped_partitions_are_cached(tmp_path, any_scheduler):
    sites = make_logged_dataset(tmp_path, [1, 2, 3, 4]).regroup("site")
    with sites.cache_partitions(["x"]) as cached:
        assert [cached.run(Reduction(["x"], lambda table: [len(table)])) for _ in range(3)] == [[4, 6]] * 3
    assert len(list(tmp_path.iterdir())) == 2 * 4  # One pass finds the sites, and one fills the cache.


def test_cluster_releases_the_partitions(tmp_path, client):
    count_reads_in_three_passes(tmp_path, [10] * 4)
    client.ncores()  # Releases are queued, and this call waits behind them.
    assert not client.futures


def test_uncached_column_is_read(tmp_path):
    with make_logged_dataset(tmp_path, [2, 3]).cache_partitions(["x"]) as cached:
        assert cached.compute_moments(MomentsRequest(("x",))).n == 5
        assert cached.compute_moments(MomentsRequest(("x", "site"))).mean.tolist() == [0.6, 0.6]


def test_read_failure_while_caching_is_a_data_error(any_scheduler):
    def fail_to_read(_):
        raise OSError("gone")

    dataset, _ = to_dataset(dd.from_map(fail_to_read, range(2), meta=pd.DataFrame({"x": [0.0]}).iloc[:0]))
    with dataset.cache_partitions(["x"]) as cached, pytest.raises(di.DataError, match="gone"):
        cached.compute_moments(MomentsRequest(("x",)))


def test_cluster_caches_the_rows_without_the_first_messages(tmp_path, client):
    with make_logged_dataset(tmp_path, [10] * 4).cache_partitions(["x"]) as cached:
        assert cached.run(Reduction(["x"], lambda _: np.ones(10**6)))[0] == 4
        stores = client.gather(list(cached.source._stores.values()))
    assert sorted(index for tables in stores for index in tables) == [0, 1, 2, 3]
    assert len(pickle.dumps(stores)) < 10**4


@pytest.mark.parametrize(("columns", "is_cached"), [(["a"], True), (["a", "b", "c"], False)])
def test_files_larger_than_the_budget_are_not_tried(tmp_path, rng, columns, is_cached):
    directory = write_files(tmp_path, [pd.DataFrame(rng.normal(size=(1000, 4)), columns=list("abcd"))] * 3)
    dataset, _ = to_dataset(di.read_parquet(directory))
    with dask.config.set({"distinf.hold": "50kB"}), dataset.cache_partitions(columns) as cached:
        assert (cached.source is not dataset.source) == is_cached


def test_task_can_fit_on_the_cluster_that_runs_it(client):
    def fit_lasso(seed):
        return di.SelectiveLasso().fit(split_evenly(make_rows(seed=seed)[["a", "b", "y"]], 3), "y").n_samples_

    assert client.gather(client.map(fit_lasso, range(2)), errors="raise") == [600, 600]
