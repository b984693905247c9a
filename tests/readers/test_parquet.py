import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dask_distinf as di
from tests.readers.parquet_files import read_values, replace_in_footer, write_parquet


@pytest.mark.parametrize("blocksize", ["1GB", 1])
def test_columns_decoded_in_several_calls(tmp_path, rng, blocksize):
    frame = pd.DataFrame(rng.normal(size=(100_000, 5)), columns=["a", "b.c", "b", "d", "e"])
    path = write_parquet(tmp_path / "part.parquet", frame, row_group_size=60_000)
    pd.testing.assert_frame_equal(di.read_parquet(path, blocksize=blocksize).compute().reset_index(drop=True), frame)


def test_hive_key_overrides_stored_column(tmp_path):
    write_parquet(tmp_path / "x=a/part.parquet")
    assert di.read_parquet(tmp_path).compute().to_dict("list") == {"n": [1, 2], "x": ["a", "a"]}


def test_dotted_name_is_not_a_struct_field(tmp_path):
    write_parquet(tmp_path / "part.parquet", {"b": [{"c": 100, "d": 0}], "b.c": [1]})
    assert read_values(tmp_path, "b.c", [("b.c", "<", 50)]) == [1]


def test_large_file_is_split_by_row_groups(tmp_path, rng):
    values = rng.normal(size=10_000)
    path = write_parquet(tmp_path / "part.parquet", {"x": values}, row_group_size=1000)
    frame = di.read_parquet(path, blocksize=path.stat().st_size * 0.35)
    assert list(frame.map_partitions(len).compute()) == [3000, 3000, 3000, 1000]
    np.testing.assert_array_equal(frame.x.compute(), values)


@pytest.mark.parametrize(("blocksize", "expected_lengths"), [("1MB", [50]), (1, [25, 25])])
def test_row_groups_override_footer_with_zero_rows(tmp_path, blocksize, expected_lengths):
    path = write_parquet(tmp_path / "part.parquet", {"x": np.arange(50.0)}, row_group_size=25)
    replace_in_footer(path, b"\x16\x64\x19", b"\x16\x00\x19", count=1)  # Thrift's num_rows field, from 50 to 0.
    assert pq.read_metadata(path).num_rows == 0
    frame = di.read_parquet(path, blocksize=blocksize)
    assert list(frame.map_partitions(len).compute()) == expected_lengths
    assert di.moments(frame).mean[0] == 24.5


def test_row_count_without_columns(tmp_path):
    write_parquet(tmp_path / "k=a/part.parquet")
    assert len(di.read_parquet(tmp_path, [], [("n", ">", 1)]).compute()) == 1
    assert read_values(tmp_path, "k") == ["a", "a"]


def test_files_may_differ_in_number_type_column_order_nulls_and_emptiness(tmp_path):
    write_parquet(tmp_path / "part-0.parquet", {"other": pa.array([], pa.int8())})
    write_parquet(tmp_path / "part-1.parquet", {"n": [1], "c": [None], "b": [True]})
    write_parquet(tmp_path / "part-2.parquet", {"c": ["u", "v"], "b": [None, True], "n": [2.5, 3.5]})
    write_parquet(tmp_path / "part-3.parquet", {"n": [1], "c": pa.array(["u"]).dictionary_encode(), "b": [False]})
    with pytest.warns(di.MissingValuesWarning):
        means = di.moments(di.read_parquet(tmp_path)).summary()["mean"]
    assert means.to_dict() == {"n": 2.25, "c=u": 0.5, "c=v": 0.5, "b": 0.5}


def test_stored_pandas_index_is_read_only_if_named(tmp_path):
    pd.DataFrame({"x": [1.0, 2.0]}, index=pd.Index(["g", "c"], name="id")).to_parquet(tmp_path / "part.parquet")
    assert list(di.read_parquet(tmp_path).columns) == ["x"]
    assert list(di.read_parquet(tmp_path, ["id"]).id.compute()) == ["g", "c"]


@pytest.mark.parametrize("file_index", [0, 2])
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: write_parquet(path, {"x": [1.0], "n": ["1"]}), "Column 'n' is .*string"),
        (lambda path: write_parquet(path, {"x": [1.0]}), "Column 'n' is missing from"),
        (lambda path: path.write_bytes(path.read_bytes()[:-20]), "not a valid Parquet file"),
        (lambda path: path.write_bytes(b""), "not a valid Parquet file"),
    ],
)
def test_error_names_invalid_file(tmp_path, corrupt, message, file_index):
    paths = [write_parquet(tmp_path / f"part-{index}.parquet") for index in range(3)]
    corrupt(paths[file_index])
    with pytest.raises(di.DistInfError, match=message) as raised:
        di.moments(di.read_parquet(tmp_path))
    assert paths[file_index].name in str(raised.value)


def test_file_changed_after_listing_is_an_error(tmp_path):
    for index in range(2):
        write_parquet(tmp_path / f"part-{index}.parquet")
    frame = di.read_parquet(tmp_path)
    write_parquet(tmp_path / "part-1.parquet", {"x": [2.0, 4.0], "n": [2, 4]})
    with pytest.raises(di.StorageError, match="part-1.parquet changed"):
        di.moments(frame)
    assert di.moments(di.read_parquet(tmp_path)).mean[0] == np.mean([1, 2, 2, 4])
