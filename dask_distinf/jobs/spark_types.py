"""Conversion of Arrow columns to types whose Parquet form Spark can read."""

import pyarrow as pa
import pyarrow.compute as pc

_MAX_DECIMAL_PRECISION = 38
_REPLACEMENTS = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.float16(): pa.float32(),
}


def get_spark_type(dtype: pa.DataType) -> pa.DataType:
    """Return the nearest type to `dtype` that Spark reads. Only timestamps lose anything: their nanoseconds."""
    types = pa.types
    if isinstance(dtype, pa.BaseExtensionType):
        return get_spark_type(dtype.storage_type)
    if types.is_timestamp(dtype):
        return pa.timestamp("us", dtype.tz)
    if types.is_time(dtype) or (types.is_decimal(dtype) and dtype.precision > _MAX_DECIMAL_PRECISION):
        return pa.string()
    if types.is_dictionary(dtype):
        value_type = get_spark_type(dtype.value_type)
        return dtype if value_type == dtype.value_type else value_type
    if types.is_struct(dtype):
        return pa.struct(map(_convert_field, dtype.fields))
    if types.is_map(dtype):
        return pa.map_(_convert_field(dtype.key_field), _convert_field(dtype.item_field))
    if types.is_fixed_size_list(dtype):
        return pa.list_(_convert_field(dtype.value_field), dtype.list_size)
    if types.is_large_list(dtype):
        return pa.large_list(_convert_field(dtype.value_field))
    if types.is_list(dtype):
        return pa.list_(_convert_field(dtype.value_field))
    return _REPLACEMENTS.get(dtype, dtype)


def _convert_field(field: pa.Field) -> pa.Field:
    return field.with_type(get_spark_type(field.type))


def convert_for_spark(table: pa.Table) -> pa.Table:
    """Return `table` with each column cast to its `get_spark_type`."""
    for index, field in enumerate(table.schema):
        if (dtype := get_spark_type(field.type)) != field.type:
            column = pc.cast(table.column(index), options=pc.CastOptions(dtype, allow_time_truncate=True))
            table = table.set_column(index, field.name, column)
    return table
