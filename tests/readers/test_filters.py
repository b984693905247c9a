import datetime
import decimal
import uuid
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import dask_distinf as di
from dask_distinf.readers import filters
from dask_distinf.readers.parquet_file import ParquetFile
from tests.readers.parquet_files import read_values, replace_in_footer, write_parquet

DAYS = [datetime.datetime(2027, 1, day) for day in (1, 2, 3)]


@pytest.fixture(scope="module")
def typed_file(tmp_path_factory):
    columns = {
        "row": [0, 1, 2],
        "int": [1, 44_000_000, 2**62 + 1],
        "float32": pa.array([0.1, np.nan, -0.0], pa.float32()),
        "decimal": [decimal.Decimal(text) for text in ("0.10", "0.25", "7.00")],
        "bool": [True, False, None],
        "text": ["2027-01-01", "6", "b"],
        "category": pd.Categorical([30, 10, 20]),
        "date": [day.date() for day in DAYS],
        "nanos": pa.array([pd.Timestamp(DAYS[0]).value + offset for offset in range(3)], pa.timestamp("ns")),
        "zoned": pd.DatetimeIndex(DAYS).tz_localize("America/New_York"),
        "time": [datetime.time(hour) for hour in (6, 12, 18)],
        "duration": [datetime.timedelta(minutes=count) for count in (1, 2, 3)],
        "uuid": pa.array([uuid.UUID(int=number) for number in range(3)], pa.uuid()),
        "vector": [[1.0], [2.0], [3.0]],
    }
    metadata = pa.Table.from_pandas(pd.DataFrame({"category": columns["category"]})).schema.metadata
    return write_parquet(tmp_path_factory.mktemp("typed") / "part.parquet", pa.table(columns, metadata=metadata))


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (("int", ">", "1e6"), [1, 2]),
        (("int", "==", str(2**62 + 1)), [2]),
        (("int", "in", [0.5, 2**62 + 1]), [2]),
        (("int", "in", np.array([1, 2**62])), [0]),
        (("int", "in", pa.array([1])), [0]),
        (("int", "in", pd.Series([1.0, np.nan])), [0]),
        (("float32", "==", 0.1), [0]),
        (("float32", "not in", ["0"]), [0]),
        (("float32", "<", 1e300), [0, 2]),
        (("decimal", "==", 0.1), [0]),
        (("decimal", ">", "0.249"), [1, 2]),
        (("bool", "!=", "True"), [1]),
        (("text", "==", datetime.date(2027, 1, 1)), [0]),
        (("category", ">=", "20"), [0, 2]),
        (("date", "in", ["2027-01-02", "2027-01-03T01:00"]), [1]),
        (("date", "<", "2027-01-02T01:00"), [0, 1]),
        (("date", "==", np.datetime64("2027-01-03")), [2]),
        (("nanos", ">", "2027-01-01T00:00:00.000000001"), [2]),
        (("nanos", "<", "9999-12-31"), [0, 1, 2]),
        (("nanos", "==", "2027-01-01T01:00+01:00"), [0]),
        (("zoned", "==", "2027-01-02"), [1]),
        (("zoned", "==", "2027-01-02T05:00Z"), [1]),
        (("zoned", "<", "9999-12-31"), [0, 1, 2]),
        (("time", ">", "11:59"), [1, 2]),
        (("duration", "<=", "120s"), [0, 1]),
        (("duration", "==", np.timedelta64(3, "m")), [2]),
        (("uuid", "==", str(uuid.UUID(int=1))), [1]),
    ],
)
def test_value_is_read_as_column_type(typed_file, condition, expected):
    assert read_values(typed_file, "row", [condition]) == expected


@pytest.mark.parametrize(
    ("invalid_filters", "message"),
    [
        ([("date", ">", "01/02/2027")], "does not fit column 'date'.*ISO date"),
        ([("date", ">", 20270102)], "ISO date"),
        ([("zoned", ">", "2027-11-07T01:30")], "add its UTC offset"),
        ([("int", ">", "many")], "expected a number"),
        ([("int", "in", [1, None])], "a null passes no filter"),
        ([("text", "==", 1)], "expected text"),
        ([("duration", ">", 5)], "with a unit"),
        ([("vector", "==", 1.0)], "cannot be filtered"),
        ([("int", "=>", 1)], "no operator"),
        ([("int", "in", 1)], "take a list"),
        ([("itn", ">", 1)], "Did you mean 'int'"),
        (("int", ">", 1), "must be a list"),
    ],
)
def test_invalid_filter_is_rejected_before_rows_are_read(typed_file, invalid_filters, message):
    with pytest.raises(di.DistInfError, match=message):
        di.read_parquet(typed_file, filters=invalid_filters)


@pytest.mark.parametrize(("operator", "expected"), [("in", [1, 1]), ("not in", [2, 2])])
def test_iterator_applies_to_every_file(tmp_path, operator, expected):
    for index in range(2):
        write_parquet(tmp_path / f"part-{index}.parquet")
    assert read_values(tmp_path, "n", [("n", operator, map(int, ["1", "3"]))]) == expected


def test_list_values_are_converted_once_for_all_files(tmp_path):
    for index in range(5):
        write_parquet(tmp_path / f"part-{index}.parquet")
    with mock.patch.object(filters, "convert_value", wraps=filters.convert_value) as convert_value:
        assert di.moments(di.read_parquet(tmp_path, ["x"], [("n", "in", range(2, 102))])).mean[0] == 2
    assert convert_value.call_count == 100


@pytest.mark.parametrize("bound", [1.0, 99.0])
def test_nan_statistic_is_ignored(tmp_path, bound):
    """Spark writes NaN as the maximum of a column with NaN."""
    path = write_parquet(tmp_path / "part.parquet", {"x": np.r_[np.nan, 1:100]})
    replace_in_footer(path, np.float64(bound).tobytes(), np.float64("nan").tobytes())
    assert read_values(path, "x", [("x", ">", 97)]) == [98, 99]
    assert read_values(path, "x", [("x", "<", 3)]) == [1, 2]


@pytest.mark.parametrize(
    ("condition", "expected"), [((">=", 25), [2, 3]), (("==", 15), [1]), (("in", [3, 38, 99]), [0, 3])]
)
def test_statistics_skip_row_groups(tmp_path, condition, expected):
    path = write_parquet(tmp_path / "part.parquet", {"n": range(40)}, row_group_size=10)
    with mock.patch.object(ParquetFile, "read_columns", autospec=True, side_effect=ParquetFile.read_columns) as spy:
        read_values(path, "n", [("n", *condition)])
    assert spy.call_args.args[2] == expected


def write_keys(directory, keys):
    for index, key in enumerate(keys):
        write_parquet(directory / f"key={key}/part.parquet", {"row": [index]})


@pytest.mark.parametrize(
    ("keys", "condition", "expected"),
    [
        (["06", "07", "10"], ("in", ["6", 10, "unknown"]), [0, 2]),
        (["06", "07", "10"], ("!=", "6"), [1, 2]),
        (["9.5", "10.5"], (">", "9.9"), [1]),
        (["1.1", "1.10", "beta"], ("==", "1.1"), [0]),
        (["1.10", "1.2"], ("==", "1.1"), []),
        (["007", "7"], ("==", "007"), [0]),
        (["1e3", "1000", "x"], ("!=", "1000"), [0, 2]),
        (["true", "True", "maybe"], ("==", "true"), [0]),
        (["true", "false"], ("!=", "True"), [1]),
        (["2027-01", "2027-02", "2027-03"], ("<", "2027-03-01"), [0, 1]),
        (["2027-01", "2027-02", "2027-03"], ("==", "2027-02"), [1]),
        (["2027-01-31", "2027-02-01"], (">=", "2027-02"), [1]),
        (["2027-01-05", "2027-01-06"], ("==", "2027-01-06T00:00:00+00:00"), [1]),
        (["20270101", "20270102"], ("==", "2027-01-02"), [1]),
        (["2027-01-01%2000%3A00%3A00", "2027-01-02%2000%3A00%3A00"], ("!=", "2027-01-02"), [0]),
    ],
)
def test_hive_key_is_compared_as_all_its_values_allow(tmp_path, keys, condition, expected):
    write_keys(tmp_path, keys)
    assert sorted(read_values(tmp_path, "row", [("key", *condition)])) == expected


@pytest.mark.parametrize(
    ("keys", "condition"),
    [
        (["007", "7"], ("==", 7)),
        (["1", "2"], (">", "soon")),
        (["1", "2"], (">", "2027-01-01")),
        (["2027-01-02"], ("!=", "01/02/2027")),
        (["2027-01-01", "2027-01-02"], ("==", "2027-01")),
    ],
)
def test_ambiguous_hive_key_comparison_is_rejected(tmp_path, keys, condition):
    write_keys(tmp_path, keys)
    with pytest.raises(di.ParameterError, match="key"):
        di.read_parquet(tmp_path, filters=[("key", *condition)])


def test_hive_keys_are_columns_and_prune_files(tmp_path):
    for site, month in [("001", 6), ("002", 10), ("a%2Fb", 11), ("__HIVE_DEFAULT_PARTITION__", 12)]:
        write_parquet(tmp_path / f"site={site}/month={month}/part.parquet")
    frame = di.read_parquet(tmp_path).compute()
    assert set(frame.site.dropna()) == {"001", "002", "a/b"}
    assert frame.site.isna().sum() == 2
    assert frame.month.dtype == "int64"
    for key_filters, expected_months in [
        ([("month", ">", 6), ("month", "<", "12")], [10, 11]),
        ([("site", "not in", ["001"])], [10, 11]),
        ([[("month", "==", 6), ("x", ">", 1)], [("month", "in", [12])]], [6, 12]),
    ]:
        selected = di.read_parquet(tmp_path, ["month"], key_filters)
        assert selected.npartitions == len(expected_months)
        assert list(selected.month.compute().unique()) == expected_months
    assert len(di.read_parquet(tmp_path, filters=[("month", "==", 1)]).compute()) == 0
