from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st

import dask_distinf as di
from dask_distinf.engine.batching import plan_batches
from dask_distinf.engine.inputs import to_dataset
from dask_distinf.engine.reduction import Reduction
from dask_distinf.selective.data_splits import make_folds
from dask_distinf.summaries.moments_request import MomentsRequest
from support.layouts import write_files

FILE_COUNT = 128


@pytest.fixture(scope="module")
def frames():
    """Small files, in which `count` is stored as integers or as floats."""
    rng = np.random.default_rng(0)
    return [
        pd.DataFrame({"x": rng.normal(size=5), "level": rng.choice(list("abc"), 5), "y": rng.normal(size=5)}).assign(
            count=rng.integers(9, size=5) + (0.5 if index % 7 == 0 else 0)
        )
        for index in range(FILE_COUNT)
    ]


@pytest.fixture(scope="module")
def directory(tmp_path_factory, frames):
    return write_files(tmp_path_factory.mktemp("small_files"), frames)


@given(st.lists(st.integers(1, 10**7), min_size=1, max_size=200))
def test_batches_cover_each_partition_once(sizes):
    batches = plan_batches(sizes, bytes_per_row=100) or [range(index, index + 1) for index in range(len(sizes))]
    assert [index for batch in batches for index in batch] == list(range(len(sizes)))
    assert all(len(batch) == 1 or sum(sizes[index] for index in batch) <= 100 * 2**15 for batch in batches)


def test_fit_equals_the_fit_in_memory(frames, directory, any_scheduler):
    actual = di.GLM().fit(di.read_parquet(directory), "y").summary()
    pd.testing.assert_frame_equal(actual, di.GLM().fit(pd.concat(frames), "y").summary(), rtol=1e-9)


def test_communication_counts_one_message_for_each_batch(directory):
    dataset, _ = to_dataset(di.read_parquet(directory))
    sizes = dataset.run(Reduction(["x"], lambda table, _: [len(table)], broadcast=(1.0,), is_row_additive=True))
    assert sum(sizes) == 5 * FILE_COUNT
    assert 16 <= len(sizes) <= 32
    assert dataset.communication.bytes_up == dataset.communication.bytes_down == 8 * len(sizes)
    assert dataset.communication.machines == FILE_COUNT


def test_other_passes_get_each_cached_partition(directory):
    dataset, _ = to_dataset(di.read_parquet(directory))
    with dataset.cache_partitions(["x"]) as cached:
        assert cached.compute_moments(MomentsRequest(("x",))).n == 5 * FILE_COUNT
        actual = cached.run(Reduction(["x"], lambda table: [(table.partition_index, len(table))]))
    assert actual == [(index, 5) for index in range(FILE_COUNT)]


def test_folds_do_not_depend_on_batching(directory, monkeypatch):
    request = MomentsRequest(("x",), folds=make_folds(3, None, None, 0))
    actual = to_dataset(di.read_parquet(directory))[0].compute_moments(request)
    monkeypatch.setattr("dask_distinf.engine.graph_sources.MIN_PARTITIONS", 10**6)
    expected = to_dataset(di.read_parquet(directory))[0].compute_moments(request)
    np.testing.assert_array_equal(actual.means, expected.means)


def test_error_names_the_file(tmp_path, frames):
    directory = write_files(tmp_path, frames)
    path = sorted(Path(directory).glob("*.parquet"))[70]
    frames[0].drop(columns="x").to_parquet(path)
    with pytest.raises(di.DataError, match=f"'x' is missing from .*{path.name}"):
        di.GLM().fit(di.read_parquet(directory), "y")
