"""The pandas index of Parquet files, which is either columns or, for a `RangeIndex`, only metadata."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dask_distinf.readers.fragments import PANDAS_INDEX, Fragment
from dask_distinf.readers.parquet import ParquetDataset
from dask_distinf.readers.parquet_file import open_file
from dask_distinf.storage.files import Location

UNNAMED_INDEX = "__index_level_0__"


def _get_range_indexes(schema: pa.Schema) -> dict[str, dict[str, Any]]:
    """Return the `start`, `stop` and `step` of a file's `RangeIndex`, by the name of the column that would hold it."""
    entries = (schema.pandas_metadata or {}).get("index_columns", [])
    return {
        UNNAMED_INDEX if entry["name"] is None else str(entry["name"]): entry
        for entry in entries
        if isinstance(entry, dict) and entry.get("kind") == "range"
    }


def find_index_fields(dataset: ParquetDataset) -> list[pa.Field]:
    """Return the levels of the index that the first or the last file stores, except a default `RangeIndex`."""
    fields = {}
    files = {fragment.file.path: fragment.file for fragment in (dataset.fragments[-1], dataset.fragments[0])}
    for file in files.values():
        with open_file(dataset.reader.root, file) as parquet:
            schema = parquet.schema
        for name, entry in _get_range_indexes(schema).items():
            if name != UNNAMED_INDEX or (entry["start"], entry["step"]) != (0, 1):
                fields[name] = pa.field(name, pa.int64())
        index_names = (schema.pandas_metadata or {}).get("index_columns", [])
        fields |= {field.name: field for field in schema if field.name in index_names}
    return [field for name, field in fields.items() if name not in dataset.reader.columns]


def read_index_columns(root: Location, fragment: Fragment, fields: Sequence[pa.Field]) -> dict[str, Any]:
    """Return the index levels `fields` for all rows of `fragment`. A level that its file lacks is null."""
    with open_file(root, fragment.file) as parquet:
        row_groups = fragment.row_groups or range(len(parquet.row_counts))
        row_count = sum(parquet.row_counts[index] for index in row_groups)
        columns = {field.name: pa.nulls(row_count, field.type) for field in fields}
        if not row_count:
            return columns
        first_row = sum(parquet.row_counts[: row_groups[0]])
        for name, entry in _get_range_indexes(parquet.schema).items():
            # A tool that filters rows may copy the metadata, which then describes other rows.
            is_current = len(range(entry["start"], entry["stop"], entry["step"])) == sum(parquet.row_counts)
            if name in columns and is_current:
                columns[name] = pa.array(entry["start"] + entry["step"] * np.arange(first_row, first_row + row_count))
        return columns | parquet.read_columns([name for name in columns if name in parquet.schema.names], row_groups)


def mark_unnamed_index(schema: pa.Schema) -> pa.Schema:
    """Return `schema` with metadata by which pandas restores its unnamed index. A named index stays a column."""
    if not (names := list(filter(PANDAS_INDEX.fullmatch, schema.names))):
        return schema
    frame = schema.empty_table().to_pandas().set_index(names)
    frame.index.names = [None if name.startswith("__index_level_") else name for name in names]
    metadata = pa.Schema.from_pandas(frame, preserve_index=True).metadata
    return schema.with_metadata(metadata) if names[0] in metadata[b"pandas"].decode() else schema
