import datetime
import decimal
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import dask_distinf as di
from dask_distinf.readers.parquet import open_dataset
from tests.readers.parquet_files import read_values, write_parquet

INSTANT = datetime.datetime(2027, 1, 1)


def read_first_table(url, columns, filters=None):
    dataset = open_dataset(url, columns, filters)
    return dataset.reader.read_table(dataset.fragments[0], columns, 0)


def test_dtypes_of_computed_frame(tmp_path):
    columns_and_dtypes = {
        "text": (["a", "b"] * 1000, "str"),
        "view": (pa.array(["a", "b"] * 1000, pa.string_view()), "str"),
        "category": (pa.array(["a", "b"] * 1000).dictionary_encode(), "category"),
        "integer": ([1, 2] * 1000, "int64"),
        "flag": ([True, None] * 1000, "boolean"),
        "decimal": ([decimal.Decimal("1.5")] * 2000, pd.ArrowDtype(pa.decimal128(2, 1))),
        "uuid": (pa.array([uuid.UUID(int=1)] * 2000, pa.uuid()), pd.ArrowDtype(pa.uuid())),
    }
    write_parquet(tmp_path / "site=a/part.parquet", {name: pair[0] for name, pair in columns_and_dtypes.items()})
    expected = {name: pair[1] for name, pair in columns_and_dtypes.items()} | {"site": "str"}
    frame = di.read_parquet(tmp_path)
    assert frame.dtypes.to_dict() == expected
    assert frame.compute().dtypes.to_dict() == expected


def test_large_integers_with_nulls_stay_exact(tmp_path):
    write_parquet(tmp_path / "part.parquet", {"id": [2**62 + 1, None, 2**62], "small": [1, None, 2]})
    frame = di.read_parquet(tmp_path).compute()
    assert frame.id.dropna().tolist() == [2**62 + 1, 2**62]
    assert frame.small.dtype == "float64"


def test_view_types_can_be_filtered_and_fitted(tmp_path):
    columns = {
        "city": pa.array(["a", "b", "c", "b"], pa.string_view()),
        "tags": pa.array([[tag] for tag in "uvwx"], pa.list_(pa.string_view())),
    }
    write_parquet(tmp_path / "part.parquet", columns)
    frame = di.read_parquet(tmp_path, filters=[("city", "!=", "c")])
    assert [tags[0] for tags in frame.compute().tags] == ["u", "v", "x"]
    assert di.moments(frame[["city"]]).summary()["mean"].to_dict() == pytest.approx({"city=a": 1 / 3, "city=b": 2 / 3})


def test_int96_timestamps_outside_nanosecond_range(tmp_path):
    values = [datetime.datetime(9999, 12, 31), datetime.datetime(1, 1, 1), INSTANT]
    write_parquet(tmp_path / "part.parquet", {"end": values}, use_deprecated_int96_timestamps=True, store_schema=False)
    assert di.read_parquet(tmp_path).end.compute().tolist() == values
    assert read_values(tmp_path, "end", [("end", ">", "2027-06-01")]) == values[:1]


@pytest.mark.parametrize("labels", [[10, 20, 30], [0.5, 1.5], [False, True]])
def test_categorical_with_non_text_labels_stays_categorical(tmp_path, rng, labels):
    frame = pd.DataFrame({"store": pd.Categorical(rng.choice(labels, 200)), "y": rng.normal(size=200)})
    frame[:100].to_parquet(tmp_path / "part-0.parquet", row_group_size=30)
    frame[100:].to_parquet(tmp_path / "part-1.parquet")
    lazy = di.read_parquet(tmp_path)
    pd.testing.assert_frame_equal(lazy.compute().reset_index(drop=True), frame)
    pd.testing.assert_frame_equal(di.GLM().fit(lazy, "y").summary(), di.GLM().fit(frame, "y").summary())


def test_categorical_in_one_file_and_integer_in_another_is_an_error(tmp_path):
    write_parquet(tmp_path / "part-0.parquet", pd.DataFrame({"store": pd.Categorical([10, 20])}))
    write_parquet(tmp_path / "part-1.parquet", {"store": [10, 20]})
    with pytest.raises(di.DataError, match="'store' is int64 in .*part-1.* a categorical of int64 in .*part-0"):
        di.moments(di.read_parquet(tmp_path))


@pytest.mark.parametrize("null_file_index", [0, 2])
@pytest.mark.parametrize("write_statistics", [True, False])
@pytest.mark.parametrize(
    ("values", "nulls"),
    [
        (["a", "b"], pa.nulls(3)),
        (["a", "b"], pa.nulls(3, pa.float64())),
        (["a", "b"], pa.array([np.nan] * 3)),
        (["a", "b"], pa.nulls(3, pa.list_(pa.int8()))),
        ([1.0, 2.0], pa.nulls(3, pa.string())),
        ([INSTANT, INSTANT.replace(day=2)], pa.nulls(3, pa.int32())),
    ],
)
def test_all_null_column_fits_any_type(tmp_path, values, nulls, write_statistics, null_file_index):
    write_parquet(tmp_path / "part-1.parquet", {"value": values})
    write_parquet(tmp_path / f"part-{null_file_index}.parquet", {"value": nulls}, write_statistics=write_statistics)
    assert read_values(tmp_path, "value") == (values + [None] * 3 if null_file_index else [None] * 3 + values)
    assert read_values(tmp_path, "value", [("value", "!=", values[0])]) == values[1:]


def test_type_of_column_that_starts_late_in_a_long_listing(tmp_path):
    for index in range(120):
        write_parquet(tmp_path / f"part-{index}.parquet", {"city": ["a"] if index > 115 else pa.nulls(1, pa.float64())})
    assert read_values(tmp_path, "city") == [None] * 116 + ["a"] * 4


def test_column_without_type_in_one_file_can_be_filled(tmp_path):
    write_parquet(tmp_path / "part-0.parquet", {"x": [1.0, 2.0]})
    write_parquet(tmp_path / "part-1.parquet", {"x": [None, None]})
    assert di.moments(di.read_parquet(tmp_path).fillna({"x": 0})).mean[0] == 0.75


@pytest.mark.parametrize("zoned_file_index", [0, 2])
@pytest.mark.parametrize("naive_value", [INSTANT, INSTANT.date()])
def test_times_without_zone_mix_with_utc_only(tmp_path, naive_value, zoned_file_index):
    write_parquet(tmp_path / "part-1.parquet", {"time": [naive_value]})
    zoned_path = tmp_path / f"part-{zoned_file_index}.parquet"
    write_parquet(zoned_path, {"time": pa.array([INSTANT], pa.timestamp("us", "UTC"))})
    actual = [pd.Timestamp(value) for value in read_values(tmp_path, "time")]
    assert actual == [pd.Timestamp(INSTANT, tz=None if zoned_file_index else "UTC")] * 2
    write_parquet(zoned_path, {"time": pa.array([INSTANT], pa.timestamp("us", "Asia/Tokyo"))})
    with pytest.raises(di.DataError, match="Column 'time' is .*Asia/Tokyo"):
        read_values(tmp_path, "time")


def test_repetitive_text_stays_dictionary_encoded_and_identifiers_do_not(tmp_path, rng):
    labels = rng.choice([f"{index:02}" + "x" * 230 for index in range(20)], 20_000)
    columns = {"label": labels, "id": [f"user-{index}" for index in range(20_000)]}
    write_parquet(tmp_path / "site=a/part.parquet", columns, store_schema=False, row_group_size=7000)
    table = read_first_table(tmp_path, ["label", "id", "site"], [("label", "!=", labels[0])])
    assert table.get_arrow("label").nbytes < 6 * len(table)
    assert table.get_arrow("label").to_pylist() == labels[labels != labels[0]].tolist()
    assert pa.types.is_dictionary(table.get_arrow("site").type)
    assert not pa.types.is_dictionary(table.get_arrow("id").type)


def test_encoded_and_plain_partitions_give_the_same_fits(tmp_path, rng):
    frame = pd.DataFrame({name: rng.choice(list("abcd"), 3200) for name in ("site", "city")})
    frame["y"] = rng.normal(size=3200)
    write_parquet(tmp_path / "part-0.parquet", frame[:3000], store_schema=False)
    write_parquet(tmp_path / "part-1.parquet", frame[3000:], store_schema=False)
    for estimator in (di.GLM(cluster="site"), di.DebiasedLasso(machine="site")):
        expected = estimator.fit(frame, "y").summary()
        pd.testing.assert_frame_equal(estimator.fit(di.read_parquet(tmp_path), "y").summary(), expected)


@pytest.mark.parametrize("encoding", ["PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_text_without_dictionary_page(tmp_path, encoding):
    labels = ["a" * 50] * 1000 + ["b"] * 1000
    write_parquet(tmp_path / "part.parquet", {"label": labels}, use_dictionary=False, column_encoding=encoding)
    assert read_first_table(tmp_path, ["label"]).get_arrow("label").to_pylist() == labels
