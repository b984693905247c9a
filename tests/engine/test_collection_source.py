from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import dask_distinf as di
from dask_distinf.engine.inputs import to_dataset
from dask_distinf.engine.reduction import Reduction
from dask_distinf.readers.parquet_file import ParquetFile
from dask_distinf.summaries.moments_request import MomentsRequest

with_each_reader = pytest.mark.parametrize("read", [di.read_parquet, dd.read_parquet], ids=["di", "dd"])


def get_partition_sizes(frame, column):
    return to_dataset(frame)[0].run(Reduction([column], lambda table: [len(table)]))


def read_column(dataset, column):
    return dataset.run(Reduction([column], lambda table: table.get_numbers(column).tolist()))


@with_each_reader
def test_each_file_stays_one_partition_when_few_columns_are_read(parquet_directory, read):
    frame = read(parquet_directory)
    assert get_partition_sizes(frame[frame.x2 < 99].assign(z=1.0)[["x0", "z"]], "x0") == [100] * 12


def test_only_the_columns_of_a_pass_are_read(parquet_directory, monkeypatch):
    requested = []
    read_columns = ParquetFile.read_columns

    def record_columns(file, columns, *arguments):
        requested.extend(columns)
        return read_columns(file, columns, *arguments)

    monkeypatch.setattr(ParquetFile, "read_columns", record_columns)
    to_dataset(di.read_parquet(parquet_directory))[0].compute_moments(MomentsRequest(("x3", "y")))
    assert requested == ["x3", "y"] * 12


def split_with_dask_ml(*frames):
    from dask_ml.model_selection import train_test_split

    return train_test_split(*frames, random_state=0, shuffle=True)


PARTITION_DEPENDENT_STEPS = {
    "random_split": lambda frame: frame.random_split([0.8, 0.2], random_state=1)[0],
    "train_test_split": lambda frame: split_with_dask_ml(frame)[0],
    "sample": lambda frame: frame.sample(frac=0.5, random_state=0),
    "filtered sample": lambda frame: frame[frame.x1 > 0].sample(frac=0.5, random_state=0).dropna(),
    "head": lambda frame: frame.head(150, npartitions=2, compute=False),
    "tail": lambda frame: frame.tail(150, compute=False),
    "map_partitions": lambda frame: frame.map_partitions(lambda partition: partition.iloc[:30]),
    "partitions": lambda frame: frame.partitions[1:3],
    "index": lambda frame: frame.reset_index(drop=True).reset_index().query("index < 40"),
    "repartition": lambda frame: frame.repartition(npartitions=5).map_partitions(lambda partition: partition[::7]),
}


@pytest.mark.filterwarnings("ignore:Insufficient elements")
@with_each_reader
@pytest.mark.parametrize("columns", [["x0", "x1", "y", "id"], None], ids=["few columns", "all columns"])
@pytest.mark.parametrize("step", PARTITION_DEPENDENT_STEPS)
def test_fit_and_predict_see_exactly_the_rows_of_compute(parquet_directory, read, columns, step):
    frame = PARTITION_DEPENDENT_STEPS[step](read(parquet_directory, columns=columns))
    expected = frame.compute()
    dataset, _ = to_dataset(frame)
    assert read_column(dataset, "id") == expected.id.tolist()
    assert len(get_partition_sizes(frame, "id")) == dataset.partition_count
    identity = di.GLM(noise="constant").fit(pd.DataFrame({"id": [0.0, 1, 2], "copy": [0.0, 1, 2]}), "copy")
    np.testing.assert_allclose(identity.predict(frame).compute(), expected.id, atol=1e-6)


@pytest.mark.parametrize("feature_count", [1, 5, 9, 20])
@pytest.mark.parametrize("target_type", ["lazy", "pandas", "numpy"])
def test_separate_target_follows_the_merged_files_of_the_features(parquet_directory, feature_count, target_type):
    frame = dd.read_parquet(parquet_directory)
    X = frame[["id", *(f"x{j}" for j in range(feature_count))]].map_partitions(lambda partition: partition + 0)
    y = {"lazy": frame.id, "pandas": frame.id.compute(), "numpy": np.arange(1200)}[target_type]
    dataset, target = to_dataset(X, y)
    assert (
        dataset.run(Reduction(["id", target], lambda table: [*(table.get_numbers(target) - table.get_numbers("id"))]))
        == [0] * 1200
    )


def test_split_of_features_and_target_has_the_rows_of_compute(parquet_directory):
    frame = dd.read_parquet(parquet_directory)
    X_train, _, y_train, _ = split_with_dask_ml(frame[["id", "x0"]], frame.id)
    dataset, target = to_dataset(X_train, y_train)
    assert read_column(dataset, "id") == read_column(dataset, target) == X_train.compute().id.tolist()


def test_split_whose_features_and_target_compute_other_rows_is_refused(parquet_directory):
    frame = dd.read_parquet(parquet_directory)
    X_train, _, y_train, _ = split_with_dask_ml(frame[[f"x{j}" for j in range(10)]], frame.y)
    assert len(X_train.compute()) != len(y_train.compute())
    with pytest.raises(di.DataError, match="Put y in the same frame"):
        di.GLM().fit(X_train, y_train)


@pytest.mark.parametrize("corrupt", [lambda path: path.write_bytes(b"PAR1"), pd.DataFrame({"other": [1]}).to_parquet])
def test_invalid_file_under_the_dask_reader_is_a_data_error(parquet_directory, corrupt):
    corrupt(Path(parquet_directory) / "part-7.parquet")
    with pytest.raises(di.DataError, match="part-7.parquet"):
        di.moments(dd.read_parquet(parquet_directory))
    with pytest.raises(di.DataError, match="read_parquet names it"):
        di.moments(dd.read_parquet(parquet_directory) + 1)


@pytest.mark.parametrize(
    "read",
    [
        lambda root: dd.read_parquet(root / "plain")[["x", "c"]],
        lambda root: dd.read_parquet(root / "plain", split_row_groups=2),
        lambda root: dd.read_parquet(
            root / "plain", blocksize="1MB", split_row_groups="adaptive", aggregate_files=True
        ),
        lambda root: dd.read_parquet(root / "plain", filters=[("x", ">", 0)]),
        lambda root: dd.read_parquet(root / "plain", index="n"),
        lambda root: dd.read_parquet(root / "plain").partitions[1],
        lambda root: dd.read_parquet(root / "plain", categories=["n"]),
        lambda root: dd.read_parquet(root / "hive"),
        lambda root: di.read_parquet(root / "plain").partitions[1].optimize(),
    ],
)
def test_unmodified_read_has_the_rows_and_partitions_that_dask_gives(tmp_path, rng, read):
    frame = pd.DataFrame({"x": rng.normal(size=300), "n": rng.integers(0, 3, 300), "c": rng.choice(["u", "v"], 300)})
    frame.to_parquet(tmp_path / "hive", partition_cols=["n"])
    dd.from_pandas(frame, 3).to_parquet(tmp_path / "plain", row_group_size=30)
    lazy = read(tmp_path)
    pd.testing.assert_frame_equal(di.moments(lazy).cov(), di.moments(lazy.compute()).cov())
    assert len(get_partition_sizes(lazy, "x")) == lazy.npartitions


ALIGNED_PAIRS = {
    "selected": lambda d: (d[["x0", "x1"]], d.y),
    "filtered": lambda d: (d[d.x1 > 0].drop(columns="y"), d[d.x1 > 0].y),
    "shuffled": lambda d: ((s := d.shuffle("x1", ignore_index=True))[["x0"]], s.y),
    "masked": lambda d: (d[["x0"]].compute(), np.ma.masked_equal(d.y.mask(d.x1 > 1, 99).compute(), 99)),
    "numpy y": lambda d: (d[["x0"]], d.y.compute().to_numpy()),
    "arrays": lambda d: (
        da.from_array(d.compute().to_numpy()[:, :4], (70, 3)),
        da.from_array(d.y.compute().values, 90),
    ),
    "pandas X": lambda d: (d.compute()[["x0"]], d.y),
    "repartitioned": lambda d: (
        dd.from_pandas(p := d.compute().reset_index(drop=True), 3)[["x0"]],
        dd.from_pandas(p.y, 7),
    ),
}


@with_each_reader
@pytest.mark.parametrize("pair", ALIGNED_PAIRS)
def test_rows_of_features_and_target_stay_paired(parquet_directory, read, pair):
    dataset, target = to_dataset(*ALIGNED_PAIRS[pair](read(parquet_directory)))
    scatter = dataset.compute_moments(MomentsRequest(("x0", target))).scatter
    assert scatter[0, 1] == pytest.approx(2 * scatter[0, 0])


@pytest.mark.parametrize(
    "make_pair",
    [
        lambda d: (d[d.x1 > 0][["x0"]], d.y),
        lambda d: (d[["x0"]], d.y.repartition(npartitions=3)),
        lambda d: (d[["x0"]], d.y.map_partitions(lambda partition: partition[::-1])),
        lambda d: (d[["x0"]], np.zeros(5)),
        lambda d: ((s := d.shuffle("x1"))[["x0"]].values, s.y.values),
        lambda d: ((s := d.shuffle("x1", ignore_index=True))[["x0"]].persist(), s.y),
        lambda d: ((s := d.set_index("x1"))[["x0"]], s.y.compute().to_numpy()),
        lambda d: (dd.from_pandas(d[["x0"]].head(90), 2), dd.from_pandas(d.y.head(100), 3)),
        lambda d: (d.compute()[["x0"]], d.y.compute().sort_values()),
    ],
)
def test_rows_that_may_not_match_are_refused(parquet_directory, make_pair):
    with pytest.raises(di.DataError, match="paired|may not match"):
        di.GLM().fit(*make_pair(dd.read_parquet(parquet_directory)))
