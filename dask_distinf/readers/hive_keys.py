"""Hive partition keys: their values in a path, their column type, and how a filter compares them."""

import datetime
import re
from collections.abc import Collection, Iterable
from fractions import Fraction
from typing import Any, Literal
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_distinf.readers.filter_values import BOOLEANS, ISO_DATE, NUMBER, convert_value, count_nanoseconds

type KeyKind = Literal["integer", "number", "boolean", "month", "timestamp", "text"]

_NULL_KEY = "__HIVE_DEFAULT_PARTITION__"
_CANONICAL_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_ISO_MONTH = re.compile(r"\d{4}-(0[1-9]|1[0-2])")
_ISO_YEAR_OR_MONTH = re.compile(r"\d{4}(-\d{2})?")
_COMPACT_DATE = re.compile(r"\d{4}(\d{4}(\d{4}(\d{2})?)?)?")
_COMPARISON_TYPES = {
    "integer": pa.int64(),
    "number": pa.decimal128(38, 0),
    "boolean": pa.bool_(),
    "month": pa.timestamp("ns"),
    "timestamp": pa.timestamp("ns"),
    "text": pa.string(),
}


def parse_keys(directory_names: Iterable[str]) -> dict[str, str | None]:
    """Return the keys in the directories of a file.

    Parameters
    ----------
    directory_names : iterable of str
        Those of the form ``name=value`` are keys, and are percent-decoded.

    Returns
    -------
    dict
        The text of each key, or None for Hive's null.
    """
    pairs = (map(unquote, directory.split("=", 1)) for directory in directory_names if "=" in directory)
    return {name: None if value == _NULL_KEY else value for name, value in pairs}


def infer_key_kind(values: Iterable[str | None]) -> KeyKind:
    """Return what all values of a key denote, which decides how a filter compares each of them.

    Parameters
    ----------
    values : iterable of str or None
        The key's value in every listed file.

    Returns
    -------
    str
        Only an "integer" key is an integer column. The others are text columns, so that ``site=001`` keeps its zeros.
    """
    distinct = {value for value in values if value is not None}
    if not distinct:
        return "text"
    if all(map(_CANONICAL_INTEGER.fullmatch, distinct)):
        return "integer"
    if all(map(NUMBER.fullmatch, distinct)):
        return "number" if _have_one_number_format(distinct) else "text"
    if all(value.lower() in BOOLEANS for value in distinct):
        return "boolean"
    if all(map(_ISO_MONTH.fullmatch, distinct)):
        return "month"
    return "timestamp" if all(map(_is_timestamp, distinct)) else "text"


def _have_one_number_format(values: Collection[str]) -> bool:
    """Return False for identifiers such as 007 beside 7, and for versions such as 1.10 beside 1.2."""
    fractions = [value.lower().partition("e")[0].partition(".")[2] for value in values]
    has_trailing_zeros = any(len(fraction) > 1 and fraction.endswith("0") for fraction in fractions)
    has_fixed_scale = len(set(map(len, fractions))) == 1
    return (has_fixed_scale or not has_trailing_zeros) and len(set(map(Fraction, values))) == len(values)


def _is_timestamp(value: str) -> bool:
    try:
        convert_value(value, pa.timestamp("ns"))
    except ValueError, ArithmeticError:
        return False
    return True


def resolve_key_kind(kind: KeyKind, operands: Iterable[Any]) -> KeyKind:
    """Return the kind in which a key is compared with some operands: ``day=20270131`` is a date beside a date.

    Parameters
    ----------
    kind : str
        The result of `infer_key_kind`.
    operands : iterable
        The values of the condition.

    Returns
    -------
    str
    """
    has_dates = any(
        isinstance(operand, datetime.date | np.datetime64) or (isinstance(operand, str) and ISO_DATE.match(operand))
        for operand in operands
    )
    return "timestamp" if has_dates and kind in ("integer", "number") else kind


def convert_key(key: str, kind: KeyKind) -> Any:
    """Return a key in the form that compares with the result of `convert_operand`.

    Parameters
    ----------
    key : str
    kind : str
        The result of `resolve_key_kind`.

    Returns
    -------
    int, Fraction or bytes
    """
    if kind in ("month", "timestamp") and (_ISO_MONTH.fullmatch(key) or _COMPACT_DATE.fullmatch(key)):
        return count_nanoseconds(pd.Timestamp(key))
    return convert_value(key, _COMPARISON_TYPES[kind])


def convert_operand(operand: Any, operator: str, kind: KeyKind) -> Any:
    """Return a filter value in the form that compares with the result of `convert_key`.

    Parameters
    ----------
    operand : object
    operator : str
    kind : str
        The result of `resolve_key_kind`.

    Returns
    -------
    int, Fraction, float or bytes
        NaN for text that can equal no key.
    """
    if isinstance(operand, str):
        is_period_start = kind == "timestamp" and operator in (">=", "<") and _ISO_YEAR_OR_MONTH.fullmatch(operand)
        if is_period_start or (kind == "month" and _ISO_MONTH.fullmatch(operand)):
            return convert_key(operand, kind)
        is_label = not (NUMBER.fullmatch(operand) or (kind == "boolean" and operand.lower() in BOOLEANS))
        if is_label and kind in ("number", "boolean") and operator[0] not in "<>":
            return float("nan")  # The column is text, so site == "A12" is valid beside site=001.
    return convert_value(operand, _COMPARISON_TYPES[kind])
