"""Conversion of filter values to the unit of a column, without rounding or overflow.

A converted value compares in Python with the column's raw Parquet statistics. It is a number of ticks for integer,
boolean, decimal and temporal columns, a float for floating-point columns, and bytes for text, binary and UUID columns.
"""

import datetime
import decimal
import math
import re
import uuid
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_distinf.readers.column_types import is_binary, is_text

NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,3})?")
ISO_DATE = re.compile(r"\d{4}-\d{2}-\d{2}")
BOOLEANS = {"false": 0, "true": 1}

_NON_FINITE = re.compile(r"[+-]?(inf|infinity|nan)", re.IGNORECASE)
_NANOSECONDS = {"D": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


def convert_value(value: Any, dtype: pa.DataType) -> Any:
    """Return a filter value in the unit of a column.

    Parameters
    ----------
    value : object
        A Python, NumPy, pandas or Arrow scalar, or its text.
    dtype : pyarrow.DataType
        The type of the column's values: neither a dictionary type nor, except for UUID, an extension type.

    Returns
    -------
    int, Fraction, float or bytes

    Raises
    ------
    ValueError, TypeError or ArithmeticError
        If `value` is not a value of that kind. The message gives the reason.
    """
    if isinstance(value, pa.Scalar):
        value = value.as_py()
    if value is None or value is pd.NA or value is pd.NaT:
        raise ValueError("a null passes no filter")
    if pa.types.is_integer(dtype):
        return _convert_number(value)
    if pa.types.is_floating(dtype):
        return _round_to_float(_convert_number(value), dtype.bit_width)
    if pa.types.is_boolean(dtype):
        return _convert_number(BOOLEANS.get(value.lower(), value) if isinstance(value, str) else value)
    if pa.types.is_decimal(dtype):
        number = _convert_number(str(value) if isinstance(value, float | np.floating) else value)  # 0.1 means 1/10.
        return number * Fraction(10) ** dtype.scale
    if pa.types.is_temporal(dtype) and not pa.types.is_interval(dtype):
        return _convert_temporal(value, dtype)
    return _convert_to_bytes(value, dtype)


def count_nanoseconds(value: pd.Timestamp | pd.Timedelta) -> int:
    """Return a duration, or the time since the epoch, in nanoseconds, also outside the range of int64.

    Parameters
    ----------
    value : pandas.Timestamp or pandas.Timedelta
        A timestamp without a time zone counts as UTC.

    Returns
    -------
    int
    """
    if pd.isna(value):
        raise ValueError("a null passes no filter")
    return int(value.asm8.view(np.int64)) * _NANOSECONDS[value.unit]


def _convert_number(value: Any) -> int | Fraction | float:
    """Return `value` exactly. The result is a float only if it is infinite or NaN."""
    if isinstance(value, int | np.integer | np.bool_) and not isinstance(value, np.timedelta64):
        return int(value)
    if isinstance(value, float | np.floating):
        return Fraction(float(value)) if math.isfinite(value) else float(value)
    if isinstance(value, str | decimal.Decimal):
        text = str(value).strip()
        if NUMBER.fullmatch(text):
            return Fraction(text)
        if _NON_FINITE.fullmatch(text):
            return float(text)
    raise ValueError("expected a number")


def _round_to_float(number: int | Fraction | float, bit_width: int) -> int | Fraction | float:
    """Round as a writer does, so that 0.1 matches a stored float32 0.1. A finite number stays finite."""
    float_type = np.dtype(f"float{bit_width}").type
    largest = float(np.finfo(float_type).max)
    return float(float_type(float(number))) if -largest <= number <= largest else number


def _convert_temporal(value: Any, dtype: pa.DataType) -> int | Fraction:
    if pa.types.is_duration(dtype):
        is_text_with_unit = isinstance(value, str) and not NUMBER.fullmatch(value)
        if not (is_text_with_unit or isinstance(value, datetime.timedelta | np.timedelta64)):
            raise ValueError("expected a duration with a unit, such as '90s'")
        nanoseconds = count_nanoseconds(pd.Timedelta(value))
    elif pa.types.is_time(dtype):
        time = datetime.time.fromisoformat(value) if isinstance(value, str) else value
        if not isinstance(time, datetime.time) or time.tzinfo:
            raise ValueError("expected a time of day without an offset")
        nanoseconds = ((time.hour * 60 + time.minute) * 60 + time.second) * 10**9 + time.microsecond * 10**3
    else:
        nanoseconds = count_nanoseconds(_parse_timestamp(value, getattr(dtype, "tz", None)))
    tick = _NANOSECONDS["D" if pa.types.is_date32(dtype) else getattr(dtype, "unit", "ms")]
    return Fraction(nanoseconds, tick) if nanoseconds % tick else nanoseconds // tick


def _parse_timestamp(value: Any, time_zone: str | None) -> pd.Timestamp:
    if not (isinstance(value, datetime.date | np.datetime64) or (isinstance(value, str) and ISO_DATE.match(value))):
        raise ValueError("expected an ISO date, such as '2027-01-31'")  # 01/02/2027 is ambiguous.
    timestamp = pd.Timestamp(str(value) if isinstance(value, str) else value)
    if time_zone is None or timestamp.tz or pd.isna(timestamp):
        return timestamp
    localized = timestamp.tz_localize(time_zone, ambiguous="NaT", nonexistent="NaT")
    if pd.isna(localized):
        raise ValueError(f"a clock change in {time_zone} skips or repeats that time, so add its UTC offset")
    return localized


def _convert_to_bytes(value: Any, dtype: pa.DataType) -> bytes:
    if is_text(dtype):
        if not isinstance(value, str | datetime.date | uuid.UUID):  # YAML parses an unquoted 2027-01-31 as a date.
            raise ValueError("expected text")
        return (value.isoformat() if isinstance(value, datetime.date) else str(value)).encode()
    if dtype == pa.uuid() and isinstance(value, str):
        return uuid.UUID(value).bytes
    if not (is_binary(dtype) or dtype == pa.uuid()):
        raise ValueError("columns of that type cannot be filtered")
    if isinstance(value, uuid.UUID):
        return value.bytes
    if not isinstance(value, bytes | str):
        raise ValueError("expected bytes")
    return value.encode() if isinstance(value, str) else value
