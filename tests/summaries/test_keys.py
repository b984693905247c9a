"""A key depends on its value, and never on the type or the partition that stores it."""

import datetime
import uuid
from decimal import Decimal
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import statsmodels.api as sm
from hypothesis import given, strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import dask_distinf as di
from dask_distinf.summaries.keys import to_label
from dask_distinf.summaries.table import Table

pytestmark = pytest.mark.filterwarnings("ignore::dask_distinf.MissingValuesWarning")

FORMAT_1_LABELS = Path(__file__).parents[1] / "results" / "saved" / "v1" / "labels"
LARGE_ID = 1_800_000_000_000_000_000
DAYS = pd.date_range("2026-01-01", periods=40)
UTC_DAYS = DAYS.tz_localize("UTC")
UUIDS = [uuid.UUID(int=2**100 + index) for index in range(40)]


def make_table(values):
    return Table(lambda _name: values, len(values))


def get_row_labels(values):
    codes, labels = make_table(values).get_levels("key")
    return [None if code < 0 else labels[code] for code in codes]


def hash_values(values):
    return make_table(values).hash_keys("key")


def assert_same_keys(columns, expected_labels):
    """Check that each of `columns` has `expected_labels`, and hashes that are equal exactly where those are."""
    is_present = np.array([label is not None for label in expected_labels])
    expected_hashes = hash_values(columns[0])[is_present]
    present_labels = np.array(expected_labels, dtype=object)[is_present]
    assert_array_equal(pd.factorize(expected_hashes)[0], pd.factorize(present_labels)[0])
    for values in columns:
        assert get_row_labels(values) == expected_labels
        assert_array_equal(hash_values(values)[is_present], expected_hashes)


def concatenate_partitions(frames):
    return dd.from_map(frames.__getitem__, range(len(frames)), meta=frames[0].iloc[:0], enforce_metadata=False)


@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(-3, 3) | st.none(), min_size=1))
def test_integer_keys_are_exact_in_every_type(values):
    columns = [
        pa.array(values, pa.int64()),
        pa.array(values, pa.int64()).dictionary_encode(),
        pa.array(values, pa.decimal128(38, 0)),
        pa.array(values, pa.decimal256(50, 9)),
        pd.Series(values, dtype="Int64"),
        pd.Series(values, dtype="int64[pyarrow]"),
        pd.Series(values, dtype="Int64").astype("category"),
        pd.Series(values, dtype=object),
    ]
    assert_same_keys(columns, values)


def test_integer_keys_beyond_int64_are_exact():
    unsigned = [2**64 - 1, 2**63, 2**63 + 1, 0, None]
    columns = [pd.Series(unsigned, dtype=dtype) for dtype in ("UInt64", object)]
    assert_same_keys([*columns, pa.array(unsigned, pa.decimal128(38, 2))], unsigned)
    signed = [-1, 2**64 - 1, 2**64, -(2**64), 0, 10**37, 10**37 + 1, -(2**63) - 1, 2**63 - 1]
    assert_same_keys([pa.array(signed, pa.decimal128(38, 0)), pd.Series(signed, dtype=object)], signed)


@given(st.lists(st.decimals(-9999, 9999, places=2), min_size=1))
def test_decimal_keys_equal_float_keys(values):
    types = [pa.decimal32(6, 2), pa.decimal128(38, 18), pa.decimal256(60, 3)]
    columns = [np.array(values, dtype=float), *(pa.array(values, dtype) for dtype in types)]
    assert_same_keys(columns, [float(value) for value in values])


def test_decimals_that_round_to_one_float_have_distinct_hashes_and_no_labels():
    values = [LARGE_ID + Decimal(fraction) for fraction in ("0", "0.25", "0.5")]
    hashes = hash_values(pa.array(values, pa.decimal128(38, 2)))
    assert len(set(hashes)) == 3
    assert_array_equal(hash_values(pa.array(values, pa.decimal128(38, 9))), hashes)
    with pytest.raises(di.DataError, match="'key' holds the decimal .* too many digits"):
        get_row_labels(pa.array(values))


@pytest.mark.parametrize("values", [np.array([LARGE_ID, np.nan]), np.array([2**24 + 2], dtype=np.float32)])
@pytest.mark.parametrize("encode", [get_row_labels, hash_values])
def test_float_keys_that_may_be_rounded_integers_are_refused(values, encode):
    with pytest.raises(di.DataError, match="'key' holds keys of 2.*Int64"):
        encode(values)


def test_zoned_timestamp_keys_ignore_zone_and_unit():
    labels = ["2026-01-01T00:00:00+00:00", "1969-07-01T04:30:00.250000+00:00", None]
    times = pd.Series(pd.to_datetime(labels, format="ISO8601"))
    zones = ["UTC", "America/New_York", "Asia/Kolkata"]
    columns = [times.dt.tz_convert(zone).dt.as_unit(unit) for zone in zones for unit in ("ms", "us", "ns")]
    mixed_zones = pd.Series([times[0].tz_convert(zones[1]), times[1].tz_convert(zones[2]), None], dtype=object)
    assert_same_keys([*columns, columns[-1].astype("category"), mixed_zones], labels)
    assert [to_label(time) for time in columns[-1][:2]] == labels[:2]


def test_date_keys_equal_midnight_timestamp_keys():
    dates = [datetime.date(2026, 1, 31), datetime.date(9999, 12, 31), None]
    array = pa.array(dates)
    columns = [array, array.cast(pa.date64()), array.cast(pa.timestamp("s")), array.cast(pa.timestamp("us"))]
    labels = ["2026-01-31", "9999-12-31", None]
    assert_same_keys([*columns, pd.Series(dates), pa.array(labels)], labels)


def test_timestamp_keys_keep_every_digit():
    labels = ["2026-01-01", "2026-01-01T00:00:01", "2026-01-01T00:00:00.000001", "2026-01-01T00:00:00.000000001"]
    times = pd.to_datetime(labels, format="ISO8601")
    assert_same_keys([pd.Series(times), pd.Series([times[0].date(), *times[1:]], dtype=object)], labels)


def test_duration_and_time_of_day_keys_ignore_unit():
    durations = pa.array([86_400, 90], pa.duration("s"))
    assert_same_keys([durations, durations.cast(pa.duration("ns"))], ["1 day, 0:00:00", "0:01:30"])
    times = pa.array([60, 3600], pa.time32("s"))
    assert_same_keys([times, times.cast(pa.time64("ns"))], ["00:01:00", "01:00:00"])


@given(st.lists(st.uuids() | st.none(), min_size=1))
def test_uuid_keys_equal_their_text(values):
    labels = [value and str(value) for value in values]
    storage = pa.array([None] + [value and value.bytes for value in values], pa.binary(16))[1:]
    columns = [pa.array(labels, pa.string()), storage, storage.cast(pa.uuid()), pd.Series(values, dtype=object)]
    assert_same_keys([*columns, pd.Series(values, dtype="category")], labels)


@given(st.lists(st.text(max_size=20) | st.none(), min_size=1), st.integers(0, 5))
def test_text_keys_ignore_layout(values, cut):
    text = pa.array(values, pa.string())
    views = pa.array(values, pa.string_view())
    columns = [
        text,
        views,
        views.dictionary_encode(),
        text.dictionary_encode(null_encoding="encode"),
        pa.chunked_array([text[:cut], text[cut:]]),
        pa.chunked_array([views[:cut], views[cut:]]),
        pa.chunked_array([text[:cut].dictionary_encode(), text[cut:].dictionary_encode()]),
        pd.Series(values, dtype="str"),
    ]
    assert_same_keys(columns, values)
    for column in columns:
        table = make_table(column).take(np.arange(len(values))[::-1])
        assert table.get_missing_mask("key").tolist() == [value is None for value in values[::-1]]


def test_dictionary_chunks_stay_encoded_beyond_their_index_type():
    indices = pa.array(np.arange(100_000) % 100, pa.int8())
    chunks = [pa.DictionaryArray.from_arrays(indices, [f"{prefix * 200}{i}" for i in range(100)]) for prefix in "ab"]
    table = make_table(pa.chunked_array(chunks))
    codes, labels = table.get_levels("key")
    assert [labels[code] for code in codes[[5, -1]]] == ["a" * 200 + "5", "b" * 200 + "99"]
    assert table.get_array("key").nbytes < 5 * len(table)


def test_level_that_first_occurs_in_the_last_row_is_listed():
    values = pd.Categorical(["b"] * 100_000 + ["c"], categories=["a", "b", "c"])
    assert get_row_labels(values)[-2:] == ["b", "c"]
    assert make_table(values).get_levels("key").labels == ["b", "c"]


@pytest.mark.parametrize("dtype", [pa.float64(), pa.string(), pa.date32(), pa.list_(pa.float32()), pa.binary()])
@pytest.mark.parametrize("name", ["x", "shop", "group"])
def test_all_null_partition_fits_any_type(dtype, name):
    frame = pd.DataFrame({"x": [1.0, 2, 4, 8], "shop": list("abab"), "group": DAYS[[0, 0, 1, 1]]})
    nulls = frame.assign(**{name: pd.arrays.ArrowExtensionArray(pa.nulls(4, dtype))})
    expected = di.moments(frame, by="group")
    actual = di.moments(concatenate_partitions([frame, nulls]), by="group")
    pd.testing.assert_frame_equal(actual.summary(), expected.summary())
    assert actual.tally.missing == {name: 4}


@pytest.mark.parametrize("dtype", [">f8", ">i4", ">U1", ">M8[s]", np.longdouble, np.float16])
def test_class_column_of_unusual_numpy_dtype(dtype, rng):
    X = rng.normal(size=(100, 2))
    classes = (X[:, 0] + rng.normal(size=100) > 0).astype(int)
    expected = di.LinearDiscriminant().fit(X, classes)
    assert_allclose(di.LinearDiscriminant().fit(X, classes.astype(dtype)).coef_, expected.coef_)


@pytest.fixture
def clustered_rows(rng):
    cluster = rng.integers(40, size=400)
    x = rng.normal(size=40)[cluster]
    return pd.DataFrame({"x": x, "y": rng.normal(size=40)[cluster] + rng.normal(size=400), "key": cluster})


@pytest.mark.parametrize(
    ("first_keys", "second_keys"),
    [
        (pa.array(LARGE_ID + np.arange(40)), pa.array(range(LARGE_ID, LARGE_ID + 40), pa.decimal128(38, 0))),
        (pa.array(UTC_DAYS), pa.array(UTC_DAYS.tz_convert("America/New_York").as_unit("ms"))),
        (pa.array(DAYS.date), pa.array(DAYS)),
        (pa.array(UUIDS), pa.array([str(value) for value in UUIDS], pa.string_view())),
    ],
    ids=["large integers", "zones", "dates", "UUIDs"],
)
def test_clusters_and_groups_span_files_of_different_types(first_keys, second_keys, clustered_rows, tmp_path):
    indices = pa.array(clustered_rows.key, mask=np.arange(400) == 0)
    for index, keys in enumerate([first_keys, second_keys]):
        keys = (
            keys.cast(pa.string()).take(indices).cast(keys.type)
            if keys.type == pa.string_view()
            else keys.take(indices)
        )
        table = pa.table({"x": clustered_rows.x, "y": clustered_rows.y, "key": keys})
        pq.write_table(table[200 * index : 200 * (index + 1)], tmp_path / f"{index}.parquet")
    rows = clustered_rows[1:]
    expected = sm.OLS(rows.y, sm.add_constant(rows.x)).fit(cov_type="cluster", cov_kwds={"groups": rows.key})

    fit = di.GLM(cluster="key", noise="hc1").fit(di.read_parquet(tmp_path), "y")

    assert fit.n_clusters_ == 40
    assert_allclose(fit.summary().std_error, expected.bse)
    groups = di.moments(di.read_parquet(tmp_path), by="key").split("key")
    assert [group.n for group in groups.values()] == np.bincount(rows.key).tolist()


@pytest.mark.parametrize(
    ("first_keys", "second_keys"),
    [(DAYS, DAYS.tz_localize("America/New_York")), (np.arange(40), np.arange(40).astype(str))],
    ids=["zone and no zone", "numbers and text"],
)
def test_ambiguous_mix_of_keys_is_refused(first_keys, second_keys, clustered_rows):
    frames = [clustered_rows.assign(key=keys[clustered_rows.key]) for keys in (second_keys, first_keys)]
    message = "'key' holds .* in some partitions and .* in others"
    with pytest.raises(di.DataError, match=message):
        di.GLM(cluster="key").fit(concatenate_partitions(frames), "y")
    with pytest.raises(di.DataError, match=message):
        di.moments(concatenate_partitions(frames), by="key")
    with pytest.raises(di.DataError, match=message):
        di.moments(concatenate_partitions([frame.astype({"key": "category"}) for frame in frames]))


def test_object_column_with_and_without_zones_is_refused():
    with pytest.raises(di.DataError, match="'key' holds times both with and without a zone"):
        get_row_labels(pd.Series([UTC_DAYS[0], DAYS[0]], dtype=object))


def test_time_levels_predict_from_any_equivalent_type():
    def predict(fit, keys):
        return fit.predict(pd.DataFrame({"key": keys}))

    def fit_levels(keys):
        return di.GLM().fit(pd.DataFrame({"key": pd.Categorical(keys[:2].repeat(2)), "y": [0.0, 2, 4, 6]}), "y")

    for fit in fit_levels(DAYS), fit_levels(UTC_DAYS):
        for keys in DAYS.date, DAYS.as_unit("s"), UTC_DAYS, UTC_DAYS.tz_convert("Asia/Tokyo"):
            assert_allclose(predict(fit, keys[:2]), [1, 5])
    with pytest.raises(di.DataError, match="'key' holds times with a zone, but the fit had times without"):
        predict(fit_levels(DAYS), DAYS.tz_localize("Asia/Tokyo"))
    with pytest.raises(di.DataError, match="'key' holds times without a zone, but the fit had times with"):
        predict(fit_levels(DAYS.tz_localize("Asia/Tokyo")), DAYS)


def test_format_1_time_levels_match_another_zone():
    fit = di.load(FORMAT_1_LABELS / "levels-zoned_timestamp.json")
    times = pd.to_datetime(["2026-01-01 05:00", "2026-01-01 17:30", "2026-07-01 04:00"], utc=True)
    expected = fit.intercept_ + np.append(0, fit.coef_)
    assert_allclose(fit.predict(pd.DataFrame({"zoned_timestamp": times})), expected)


def test_format_1_moments_add_to_the_same_groups():
    saved = di.load(FORMAT_1_LABELS / "Moments-date-zoned_timestamp.json")
    rows = pd.DataFrame({"a": [1.0], "date": DAYS[:1], "zoned_timestamp": UTC_DAYS[:1] + pd.Timedelta(hours=5)})
    new = di.moments(rows, by=["date", "zoned_timestamp"])
    for total in saved + new, new + saved:
        assert total.keys == saved.keys
        assert (total.counts - saved.counts).tolist() == [1, 0, 0]


@given(
    st.lists(st.text("a\0", max_size=17) | st.text("aé", min_size=7, max_size=9) | st.none(), min_size=1),
    st.integers(0, 3),
)
def test_short_strings_that_differ_in_one_byte_are_distinct(values, offset):
    values = (values * 1000)[:1000]  # Fewer rows are encoded by Arrow.
    for dtype in pa.string(), pa.large_string():
        assert get_row_labels(pa.array(["padding"] * offset + values, dtype)[offset:]) == values


@pytest.mark.parametrize("count", [2048, 2049])
def test_text_keys_at_the_capacity_of_the_short_string_table(count):
    values = [f"{index:016}" for index in range(count)] * 2
    assert get_row_labels(pa.array(values)) == values
