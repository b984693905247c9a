import operator
import os
import pickle
import threading
from functools import partial

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask.callbacks import Callback
from hypothesis import given, strategies as st
from threadpoolctl import OpenBLASController, ThreadpoolController, threadpool_info, threadpool_limits

import dask_distinf as di
from dask_distinf.engine.communication import Communication
from dask_distinf.engine.graph import FAN_IN
from dask_distinf.engine.inputs import to_dataset
from dask_distinf.engine.reduction import Reduction, Shuffle
from dask_distinf.engine.scheduling import OpaqueFunction
from support.layouts import split_at, split_evenly
from support.methods import make_rows


def get_blas_thread_counts(_table=None):
    return [library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"]


def set_blas_thread_counts(counts):
    """Set the counts, and leave any thread free to change them, which `threadpool_limits` would not."""
    for library, count in zip(ThreadpoolController().select(user_api="blas").lib_controllers, counts, strict=True):
        library.set_num_threads(count)
    OpenBLASController.clear_controlling_thread(force=True)


def test_bytes_are_those_of_the_messages(parquet_directory):
    dataset, _ = to_dataset(di.read_parquet(parquet_directory))
    total = dataset.run(Reduction(["x0"], lambda table, values: (values[:3], len(table)), broadcast=(np.ones(5),)))
    assert (total[0].tolist(), total[1]) == ([12, 12, 12], 1200)
    assert dataset.communication == Communication(1, 12 * 32, 12 * 40, machines=12, most_up=32)


def test_message_over_the_budget_is_refused(parquet_directory):
    dataset = to_dataset(di.read_parquet(parquet_directory))[0].limit_traffic(128)
    assert [dataset.run(Reduction(["x0"], len)) for _ in range(2)] == [1200, 1200]
    with pytest.raises(di.LimitError, match="budget_bits=128 is too small.* 192 bits"):
        dataset.run(Reduction(["x0"], len))


def test_no_merge_exceeds_the_fan_in():
    def combine(fan_ins):
        return max(len(fan_ins), *fan_ins)

    dataset, _ = to_dataset(split_evenly(pd.DataFrame({"x": range(200)}), 200))
    assert dataset.run(Reduction(["x"], lambda table: 0, combine=combine)) == FAN_IN


@given(cuts=st.lists(st.integers(0, 60), max_size=20), bucket_count=st.integers(1, 10), in_memory=st.booleans())
def test_shuffle_delivers_each_message_to_its_bucket_in_order(cuts, bucket_count, in_memory):
    def map_partition(table):
        values = table.get_numbers("x")
        return {bucket: values[values % bucket_count == bucket].tolist() for bucket in range(bucket_count)}

    frame = pd.DataFrame({"x": range(60)})
    dataset, _ = to_dataset(frame if in_memory else split_at(frame, sorted(cuts)))
    shuffle = Shuffle(bucket_count=bucket_count, finalize=lambda values: [values])
    actual = dataset.run(Reduction(["x"], map_partition, shuffle=shuffle))
    assert actual == [list(range(bucket, 60, bucket_count)) for bucket in range(bucket_count)]
    assert dataset.communication.bytes_up == 2 * 8 * 60


def test_input_in_memory_needs_no_scheduler(rng):
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed on Dask")):
        assert di.moments(rng.normal(size=(10, 2))).n == 10


def test_tasks_get_one_blas_thread_and_the_limit_is_restored(parquet_directory):
    dataset, _ = to_dataset(di.read_parquet(parquet_directory))
    with threadpool_limits(2, user_api="blas"):
        assert [set(dataset.run(Reduction(["x0"], get_blas_thread_counts))) for _ in range(3)] == [{1}] * 3
        assert set(get_blas_thread_counts()) == {2}


def test_overlapping_fits_restore_the_blas_thread_count():
    """The second fit starts while the first has set the limit, and ends after the first has restored it."""
    started = [threading.Event(), threading.Event()]
    first_has_ended = threading.Event()

    def run_until(index, event):
        def wait_for_event(_table):
            started[index].set()
            return event.wait(timeout=30)

        to_dataset(split_evenly(pd.DataFrame({"x": [1.0]}), 1))[0].run(Reduction(["x"], wait_for_event))

    first = threading.Thread(target=run_until, args=(0, started[1]))
    second = threading.Thread(target=run_until, args=(1, first_has_ended))
    original_counts = get_blas_thread_counts()
    set_blas_thread_counts([2] * len(original_counts))
    try:
        first.start()
        started[0].wait(timeout=30)
        second.start()
        first.join()
        first_has_ended.set()
        second.join()
        assert set(get_blas_thread_counts()) == {2}
    finally:
        set_blas_thread_counts(original_counts)


def test_moments_take_one_pass(parquet_directory):
    passes = []
    with Callback(start=passes.append):
        di.moments(di.read_parquet(parquet_directory).assign(c="text"), by="c")
    assert len(passes) == 1


def test_passes_run_on_the_workers_of_the_active_client(parquet_directory, client):
    frame = di.read_parquet(parquet_directory)
    assert os.getpid() not in to_dataset(frame)[0].run(Reduction(["x0"], lambda table: [os.getpid()]))
    np.testing.assert_allclose(di.moments(frame).cov(), pd.read_parquet(parquet_directory).cov())
    with pytest.raises(di.DataError, match="'bad' holds an infinite"):
        di.moments(frame.assign(bad=np.inf))


def test_worker_on_another_python_version_gives_a_clear_error(monkeypatch):
    pickled = pickle.dumps(OpaqueFunction(partial(operator.add, 1)))
    assert pickle.loads(pickled)(1) == 2
    monkeypatch.setattr("dask_distinf.engine.scheduling._PYTHON_VERSION", "3.99")
    with pytest.raises(di.DistInfError, match=r"client runs Python 3\.1\d and a Dask worker runs Python 3\.99"):
        pickle.loads(pickled)(1)


def test_batched_partitions_give_the_same_bits(rng, monkeypatch):
    parts = [pd.DataFrame(rng.normal(size=(3, 2))) for _ in range(200)]
    frame = dd.from_map(lambda i: parts[i], range(200))
    expected = di.moments(frame)
    monkeypatch.setattr("dask_distinf.engine.graph._MIN_TASKS", 2)
    monkeypatch.setattr("dask_distinf.engine.graph._MIN_TASKS_PER_THREAD", 0)
    tasks = []
    with Callback(pretask=lambda key, *_: tasks.append(key)):
        actual = di.moments(frame)
    assert len(tasks) == 4 + 1
    np.testing.assert_array_equal(actual.scatter, expected.scatter)
    assert to_dataset(frame)[0].run(Reduction(["0"], lambda table: [table.partition_index])) == list(range(200))


@pytest.mark.filterwarnings("ignore::dask_distinf.MissingValuesWarning")
def test_rows_in_memory_give_the_same_result_on_several_cores(monkeypatch):
    frame = make_rows(3000).assign(b=lambda d: d.b.mask(d.c < 5)).sort_values("shop").drop(columns=["key", "late"])
    expected = di.SelectiveLassoCV().fit(frame, "y")
    monkeypatch.setattr("dask_distinf.engine.sources._MIN_ROWS_PER_THREAD", 100)
    monkeypatch.setattr("dask_distinf.engine.sources.count_available_cores", lambda: 7)
    assert to_dataset(frame)[0].run(Reduction(["a"], lambda table: 1, is_row_additive=True)) == 7
    actual = di.SelectiveLassoCV().fit(frame, "y")
    pd.testing.assert_frame_equal(actual.summary(), expected.summary(), rtol=1e-7)
    assert (actual.tally_, actual.communication_) == (expected.tally_, expected.communication_)
