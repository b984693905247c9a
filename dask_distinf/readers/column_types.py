"""The Arrow types that the reader returns in place of the stored ones."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

_TEXT_TYPE_IDS = {pa.string().id, pa.large_string().id, pa.string_view().id}
_UTC_NAMES = ("UTC", "Etc/UTC", "+00:00")
_VIEW_REPLACEMENTS = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}


def is_text(dtype: pa.DataType) -> bool:
    """Return whether a type is one of Arrow's three string types.

    Parameters
    ----------
    dtype : pyarrow.DataType

    Returns
    -------
    bool
    """
    return dtype.id in _TEXT_TYPE_IDS


def find_text_columns(schema: pa.Schema, names: Iterable[str]) -> list[str]:
    """Return the columns that have a string type.

    Parameters
    ----------
    schema : pyarrow.Schema
    names : iterable of str
        The candidates.

    Returns
    -------
    list of str
    """
    text_names = {schema.field(index).name for index, dtype in enumerate(schema.types) if dtype.id in _TEXT_TYPE_IDS}
    return [name for name in names if name in text_names] if text_names else []


def is_binary(dtype: pa.DataType) -> bool:
    """Return whether a type is one of Arrow's four binary types.

    Parameters
    ----------
    dtype : pyarrow.DataType

    Returns
    -------
    bool
    """
    return dtype in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(dtype)


def get_value_type(dtype: pa.DataType) -> pa.DataType:
    """Return the type of a column's values, without dictionary encoding or an extension other than UUID.

    Parameters
    ----------
    dtype : pyarrow.DataType

    Returns
    -------
    pyarrow.DataType
    """
    if pa.types.is_dictionary(dtype):
        return get_value_type(dtype.value_type)
    return dtype.storage_type if isinstance(dtype, pa.JsonType | pa.Bool8Type) else dtype


def decode_text(array: pa.Array) -> pa.Array:
    """Undo the dictionary encoding that the reader gives plain text, for code that treats a categorical differently.

    Parameters
    ----------
    array : pyarrow.Array
        A pandas categorical is returned as it is. Its codes are narrower than the reader's int32 below 32,768 labels.

    Returns
    -------
    pyarrow.Array
    """
    return array.cast(pa.large_string()) if array.type == pa.dictionary(pa.int32(), pa.string()) else array


def replace_view_types(dtype: pa.DataType) -> pa.DataType:
    """Replace `string_view` and `binary_view`, which most Arrow kernels reject, at any depth of a type.

    Parameters
    ----------
    dtype : pyarrow.DataType

    Returns
    -------
    pyarrow.DataType
    """

    def replace_in_field(field: pa.Field) -> pa.Field:
        return field.with_type(replace_view_types(field.type))

    if not dtype.num_fields:
        return _VIEW_REPLACEMENTS.get(dtype.id, dtype)
    if pa.types.is_struct(dtype):
        return pa.struct(map(replace_in_field, dtype))
    if pa.types.is_map(dtype):
        return pa.map_(replace_in_field(dtype.key_field), replace_in_field(dtype.item_field), dtype.keys_sorted)
    if pa.types.is_large_list(dtype):
        return pa.large_list(replace_in_field(dtype.value_field))
    if pa.types.is_list(dtype) or pa.types.is_fixed_size_list(dtype):
        return pa.list_(replace_in_field(dtype.value_field), getattr(dtype, "list_size", -1))
    return dtype


def align_time_zone(actual: pa.DataType, expected: pa.DataType) -> pa.DataType | None:
    """Return the type to read a column in, where only one of two files gives its times a zone.

    Spark writes the same instants without a zone as INT96, and in UTC otherwise.

    Parameters
    ----------
    actual : pyarrow.DataType
        The column's type in the file being read.
    expected : pyarrow.DataType
        Its type in the dataset's schema.

    Returns
    -------
    pyarrow.DataType or None
        `actual` if both types have a zone or neither has. None if the zone is not UTC, so that the mix is ambiguous.
    """
    actual_zone = getattr(actual, "tz", None)
    expected_zone = getattr(expected, "tz", None)
    if (actual_zone is None) == (expected_zone is None):
        return actual
    has_dates = all(pa.types.is_timestamp(dtype) or pa.types.is_date(dtype) for dtype in (actual, expected))
    if not has_dates or (actual_zone or expected_zone) not in _UTC_NAMES:
        return None
    return pa.timestamp(getattr(actual, "unit", "us"), expected_zone)


def normalize_schema(schema: pa.Schema, restores_categoricals: bool) -> pa.Schema:
    """Return the types in which a file's columns are read.

    Parameters
    ----------
    schema : pyarrow.Schema
        The schema as Arrow reads it, with the file's metadata.
    restores_categoricals : bool
        Whether a pandas categorical whose labels are not text becomes a dictionary. Arrow restores only the others.

    Returns
    -------
    pyarrow.Schema
        `schema` itself if no type changes.
    """
    types = schema.types
    replacements = {
        index: replacement
        for index, dtype in enumerate(types)
        if (dtype.num_fields or dtype.id in _VIEW_REPLACEMENTS) and (replacement := replace_view_types(dtype)) != dtype
    }
    if restores_categoricals and b'"categorical"' in (schema.metadata or {}).get(b"pandas", b""):
        for column in schema.pandas_metadata["columns"]:
            if column["pandas_type"] == "categorical":
                index = schema.get_field_index(str(column.get("field_name", column["name"])))
                if index >= 0 and (pa.types.is_primitive(types[index]) or pa.types.is_decimal128(types[index])):
                    replacements[index] = pa.dictionary(pa.int32(), types[index])
    if not replacements:
        return schema
    fields = [field.with_type(replacements.get(index, field.type)) for index, field in enumerate(schema)]
    return pa.schema(fields, schema.metadata)


def convert_column(column: pa.ChunkedArray, dtype: pa.DataType) -> pa.ChunkedArray:
    """Convert a decoded column to its type in `normalize_schema`.

    Parameters
    ----------
    column : pyarrow.ChunkedArray
        A column that is dictionary-encoded is returned as it is.
    dtype : pyarrow.DataType

    Returns
    -------
    pyarrow.ChunkedArray
    """
    if column.type == dtype or pa.types.is_dictionary(column.type):
        return column
    if not pa.types.is_dictionary(dtype):
        return column.cast(dtype)
    labels = column.unique().drop_null().sort()  # The file does not keep the order, and this is pandas' default.
    codes = pc.index_in(column, labels).chunks
    return pa.chunked_array([pa.DictionaryArray.from_arrays(chunk, labels) for chunk in codes], dtype)
