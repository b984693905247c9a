"""Filters select the rows that the same comparison selects in plain Python."""

import datetime
import decimal
import operator
import tempfile
import zoneinfo
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, strategies as st

from dask_distinf.readers.filters import OPERATORS, evaluate_filters, parse_filters
from dask_distinf.readers.parquet import open_dataset
from tests.readers.parquet_files import read_values, write_parquet

PYTHON_OPERATORS = {
    "==": operator.eq,
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": lambda value, operands: value in operands,
    "not in": lambda value, operands: value not in operands,
}


class ColumnCase(NamedTuple):
    """Strategies for a column's values, and for filter values that the type cannot necessarily represent."""

    dtype: Any
    values: st.SearchStrategy
    operands: st.SearchStrategy = st.nothing()


def make_integer_case(dtype):
    limits = np.iinfo(dtype.to_pandas_dtype())
    values = st.integers(limits.min, limits.max) | st.sampled_from([limits.min, limits.max, limits.max - 1, 0, 1])
    return ColumnCase(dtype, values, st.integers() | st.floats() | st.sampled_from([0.5, -0.5, limits.max + 1]))


def make_decimal_case(dtype):
    limit = 10**dtype.precision - 1
    values = st.integers(-limit, limit).map(lambda ticks: decimal.Decimal(f"{ticks}E-{dtype.scale}"))
    return ColumnCase(dtype, values, st.integers() | st.decimals(-(10**80), 10**80, places=5))


def make_timestamps(time_zone=None):
    days = st.datetimes(datetime.datetime(1, 1, 2), datetime.datetime(9999, 12, 31))
    return days.map(lambda value: value.replace(tzinfo=time_zone, fold=0))


UTC_TIMESTAMPS = make_timestamps(datetime.UTC)
OFFSET_TIMESTAMPS = make_timestamps(datetime.timezone(datetime.timedelta(hours=5, minutes=30)))
NANOSECOND_TIMESTAMPS = st.integers(-(2**62), 2**62).map(pd.Timestamp)
DURATIONS = st.timedeltas(datetime.timedelta(-(10**5)), datetime.timedelta(10**5))
TEXT = st.text("ab1.é\U0001f600 ", max_size=3)

STORED_CASES = [
    *map(make_integer_case, [pa.int8(), pa.int16(), pa.int32(), pa.int64()]),
    *map(make_integer_case, [pa.uint8(), pa.uint16(), pa.uint32(), pa.uint64()]),
    *(
        ColumnCase(dtype, st.floats(width=dtype.bit_width) | st.just(-0.0), st.sampled_from([0, 10**400, -(10**400)]))
        for dtype in (pa.float16(), pa.float32(), pa.float64())
    ),
    *map(make_decimal_case, [pa.decimal32(5, 1), pa.decimal64(18, 2), pa.decimal128(38, 0), pa.decimal256(70, 3)]),
    ColumnCase(pa.bool_(), st.booleans(), st.integers(-1, 2)),
    *(ColumnCase(dtype, TEXT) for dtype in (pa.string(), pa.large_string(), pa.string_view())),
    ColumnCase(pa.dictionary(pa.int8(), pa.string()), TEXT),
    *(ColumnCase(dtype, st.binary(max_size=2)) for dtype in (pa.binary(), pa.large_binary(), pa.binary_view())),
    ColumnCase(pa.binary(2), st.binary(min_size=2, max_size=2), st.binary(max_size=3)),
    ColumnCase(pa.uuid(), st.uuids()),
    *(ColumnCase(dtype, st.dates()) for dtype in (pa.date32(), pa.date64())),
    ColumnCase(pa.timestamp("s"), make_timestamps().map(lambda value: value.replace(microsecond=0)), make_timestamps()),
    ColumnCase(pa.timestamp("us"), make_timestamps(), NANOSECOND_TIMESTAMPS),
    ColumnCase(pa.timestamp("ns"), NANOSECOND_TIMESTAMPS, make_timestamps()),
    ColumnCase(pa.timestamp("us", "UTC"), UTC_TIMESTAMPS, OFFSET_TIMESTAMPS),
    ColumnCase(pa.timestamp("us", zoneinfo.ZoneInfo("America/New_York")), UTC_TIMESTAMPS, OFFSET_TIMESTAMPS),
    ColumnCase(pa.time32("s"), st.times().map(lambda value: value.replace(microsecond=0)), st.times()),
    *(ColumnCase(pa.time64(unit), st.times()) for unit in ("us", "ns")),
    ColumnCase(pa.duration("s"), st.integers(-9, 9).map(lambda count: datetime.timedelta(seconds=count)), DURATIONS),
    ColumnCase(pa.duration("us"), DURATIONS),
    ColumnCase(pa.null(), st.none(), st.integers() | TEXT),
]

KEY_CASES = {
    "integer": ColumnCase(None, st.integers(-(2**63), 2**64), st.integers() | st.sampled_from([0.5, float("inf")])),
    "float": ColumnCase(None, st.floats(allow_nan=False, allow_infinity=False).map(lambda value: value + 0.0)),
    "decimal": ColumnCase(None, st.decimals(1, 100, places=2), st.integers(0, 100)),
    "boolean": ColumnCase(None, st.booleans()),
    "text": ColumnCase(None, st.text("ab/=%é ", min_size=1, max_size=3), TEXT),
    "uuid": ColumnCase(None, st.uuids(version=4)),
    "date": ColumnCase(None, st.dates()),
    "timestamp": ColumnCase(None, make_timestamps()),
    "zoned timestamp": ColumnCase(None, UTC_TIMESTAMPS | OFFSET_TIMESTAMPS),
    "time": ColumnCase(None, st.times().map(str)),
}


def draw_condition(data, case, values):
    """Return an operator and its operand, which is often one of `values`."""
    present = [value for value in values if value is not None]
    operands = (st.sampled_from(present) if present else st.nothing()) | case.values | case.operands
    operands = operands.filter(lambda operand: operand is not None)
    name = data.draw(st.sampled_from(OPERATORS))
    return name, data.draw(st.lists(operands, max_size=3) if name.endswith("in") else operands)


def select_in_python(values, name, operand):
    return [
        index
        for index, value in enumerate(values)
        if value is not None and value == value and PYTHON_OPERATORS[name](value, operand)
    ]


def format_operand(operand):
    return list(map(str, operand)) if isinstance(operand, list) else str(operand)


@pytest.mark.parametrize("case", STORED_CASES, ids=lambda case: str(case.dtype))
@given(data=st.data())
def test_filter_on_stored_column_equals_python(case, data):
    values = data.draw(st.lists(case.values | st.none(), min_size=1, max_size=8))
    columns = {"row": range(len(values)), "value": pa.array(values, case.dtype)}
    with tempfile.TemporaryDirectory() as directory:
        path = write_parquet(
            Path(directory, "part.parquet"),
            columns,
            row_group_size=data.draw(st.integers(1, 4)),
            store_decimal_as_integer=data.draw(st.booleans()),
        )
        dataset = open_dataset(path)
        table = dataset.reader.read_table(dataset.fragments[0], ["value"], 0)
        for _ in range(2):
            name, operand = draw_condition(data, case, values)
            expected = select_in_python(values, name, operand)
            filters = [("value", name, operand)]
            assert read_values(path, "row", filters) == expected
            assert np.flatnonzero(evaluate_filters(parse_filters(filters), table)).tolist() == expected


@pytest.mark.parametrize("case", KEY_CASES.values(), ids=KEY_CASES)
@given(data=st.data())
def test_filter_on_hive_key_equals_python(case, data):
    values = data.draw(st.lists(case.values, min_size=1, max_size=4)) + data.draw(st.lists(st.none(), max_size=1))
    name, operand = draw_condition(data, case, values)
    with tempfile.TemporaryDirectory() as directory:
        for index, value in enumerate(values):
            key = "__HIVE_DEFAULT_PARTITION__" if value is None else quote(str(value), safe="")
            write_parquet(Path(directory, f"key={key}", f"part-{index}.parquet"), {"row": [index]})
        expected = select_in_python(values, name, operand)
        assert sorted(read_values(directory, "row", [("key", name, operand)])) == expected
        assert sorted(read_values(directory, "row", [("key", name, format_operand(operand))])) == expected


CONDITIONS = st.tuples(st.sampled_from(["key", "a", "b"]), st.sampled_from(OPERATORS[:-2]), st.integers(0, 3))


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    directory = tmp_path_factory.mktemp("grid")
    rows = [{"key": key, "a": a, "b": b} for key in range(3) for a in (0, 1, 2, None) for b in (0, 1, 2, None)]
    for key in range(3):
        stored = [{"row": index, "a": row["a"], "b": row["b"]} for index, row in enumerate(rows) if row["key"] == key]
        write_parquet(directory / f"key={key}/part.parquet", pa.Table.from_pylist(stored), row_group_size=4)
    return directory, rows


@given(clauses=st.lists(st.lists(CONDITIONS, min_size=1, max_size=3), min_size=1, max_size=3))
def test_disjunction_of_conjunctions_equals_python(grid, clauses):
    directory, rows = grid
    expected = [
        index
        for index, row in enumerate(rows)
        if any(all(select_in_python([row[column]], *test) for column, *test in clause) for clause in clauses)
    ]
    assert read_values(directory, "row", clauses) == expected
