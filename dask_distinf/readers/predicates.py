"""A comparison with converted values, evaluated on an Arrow column or on the bounds of its values."""

import bisect
import decimal
import math
import operator
import sys
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

_ARROW_ORDERINGS = {"<": pc.less, "<=": pc.less_equal, ">": pc.greater, ">=": pc.greater_equal}


class Predicate:
    """A test of single values. A null or NaN never passes.

    Parameters
    ----------
    operator : str
        One of `filters.OPERATORS`.
    values : iterable
        The operands, from `convert_value`. Only "in" and "not in" have other than one.
    """

    def __init__(self, operator: str, values: Iterable[Any]) -> None:
        self.values = sorted({value for value in values if value == value})  # NaN equals and bounds nothing.
        self.ordering = operator if operator in ORDERINGS and self.values else None
        self.is_negated = operator in ("!=", "not in")

    def evaluate_range(self, minimum: Any, maximum: Any) -> bool | None:
        """Test every value in a closed interval.

        Parameters
        ----------
        minimum, maximum : object
            The bounds, in the unit of the operands.

        Returns
        -------
        bool or None
            True if all values pass, False if none does, and None if the bounds do not decide.
        """
        if self.ordering:
            outcomes = {ORDERINGS[self.ordering](bound, self.values[0]) for bound in (minimum, maximum)}
            return outcomes.pop() if len(outcomes) == 1 else None
        if bisect.bisect_left(self.values, minimum) == bisect.bisect_right(self.values, maximum):
            return self.is_negated
        return not self.is_negated if minimum == maximum else None


class ColumnPredicate(Predicate):
    """A predicate on the Arrow columns of one type.

    Parameters
    ----------
    operator : str
        One of `filters.OPERATORS`.
    values : iterable
        The operands, from `convert_value`.
    dtype : pyarrow.DataType
        The type of the column's values.
    """

    def __init__(self, operator: str, values: Iterable[Any], dtype: pa.DataType) -> None:
        super().__init__(operator, values)
        self._dtype = _get_comparison_type(dtype)

    def evaluate(self, column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
        """Test every row.

        Parameters
        ----------
        column : pyarrow.Array or pyarrow.ChunkedArray
            Values of the predicate's type, which may be dictionary-encoded.

        Returns
        -------
        pyarrow.Array or pyarrow.ChunkedArray
            True for a row that passes, and False or null for any other.
        """
        if pa.types.is_dictionary(column.type):
            chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
            masks = [self.evaluate(chunk.dictionary).take(chunk.indices) for chunk in chunks]
            return pa.chunked_array(masks, pa.bool_())
        if isinstance(column.type, pa.BaseExtensionType):
            column = column.cast(column.type.storage_type)
        column = column.cast(self._dtype)
        ordering, operands = self._arrow_test
        if ordering:
            return _ARROW_ORDERINGS[ordering](column, operands[0])
        is_member = pc.equal(column, operands[0]) if len(operands) == 1 else pc.is_in(column, operands)
        if not (self.is_negated or self._is_tautology):
            return is_member
        return pc.and_not(pc.invert(is_member), pc.is_null(column, nan_is_null=True))

    @cached_property
    def _is_tautology(self) -> bool:
        """Whether the ordering holds for every value of the type."""
        tick_range = _get_tick_range(self._dtype)
        return bool(self.ordering and tick_range and self.evaluate_range(*tick_range))

    @cached_property
    def _arrow_test(self) -> tuple[str | None, pa.Array]:
        """An equivalent ordering, or None for a membership test, with operands that the type can represent."""
        if pa.types.is_floating(self._dtype):
            return self._build_float_test()
        if not (tick_range := _get_tick_range(self._dtype)):
            return self.ordering, pa.array(self.values, self._dtype)
        ordering = self.ordering
        if ordering is None:
            minimum, maximum = tick_range
            ticks = [int(value) for value in self.values if minimum <= value <= maximum and value == int(value)]
        elif self.evaluate_range(*tick_range) is None:
            ticks = [math.ceil(self.values[0]) if ordering in ("<", ">=") else math.floor(self.values[0])]
        else:
            return None, pa.array([], self._dtype)
        if pa.types.is_decimal(self._dtype):
            return ordering, pa.array([decimal.Decimal(f"{tick}E{-self._dtype.scale}") for tick in ticks], self._dtype)
        return ordering, pa.array(ticks, self._dtype)

    def _build_float_test(self) -> tuple[str | None, pa.Array]:
        largest = sys.float_info.max
        floats = [float(value) for value in self.values if not largest < abs(value) < math.inf]
        if self.ordering and not floats:  # The bound lies between the largest float and infinity.
            is_positive = self.values[0] > 0
            orderings = {"<": "<=", ">=": ">"} if is_positive else {"<=": "<", ">": ">="}
            return orderings.get(self.ordering, self.ordering), pa.array([largest if is_positive else -largest])
        zeros = [0.0, -0.0] if not self.ordering and 0 in floats else []  # Arrow hashes their bits.
        return self.ordering, pa.array([*floats, *zeros], self._dtype)


def _get_comparison_type(dtype: pa.DataType) -> pa.DataType:
    """Return a type that holds the values of `dtype` and has all of Arrow's comparison kernels."""
    if pa.types.is_integer(dtype) or pa.types.is_decimal256(dtype):
        return dtype
    if pa.types.is_boolean(dtype):
        return pa.uint8()
    if pa.types.is_floating(dtype):
        return pa.float64()
    if pa.types.is_decimal(dtype):
        return pa.decimal128(dtype.precision, dtype.scale)
    if pa.types.is_temporal(dtype):
        return pa.int32() if dtype.bit_width == 32 else pa.int64()
    return pa.binary() if dtype in (pa.string(), pa.binary()) else pa.large_binary()


def _get_tick_range(dtype: pa.DataType) -> tuple[int, int] | None:
    """Return the smallest and largest unscaled value of an integer or decimal type."""
    if pa.types.is_decimal(dtype):
        return 1 - 10**dtype.precision, 10**dtype.precision - 1
    if pa.types.is_unsigned_integer(dtype):
        return 0, 2**dtype.bit_width - 1
    if pa.types.is_signed_integer(dtype):
        return -(2 ** (dtype.bit_width - 1)), 2 ** (dtype.bit_width - 1) - 1
    return None
