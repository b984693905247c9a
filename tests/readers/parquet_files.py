"""Helpers that write and read the Parquet files of the reader tests."""

import pyarrow as pa
import pyarrow.parquet as pq

from dask_distinf.readers.parquet import open_dataset


def write_parquet(path, columns=None, **options):
    """Write a mapping or a pandas frame, by default two rows, and create the file's directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"x": [1.0, 2.0], "n": [1, 2]} if columns is None else columns), path, **options)
    return path


def replace_in_footer(path, old, new, count=-1):
    """Replace bytes in the footer by as many others, to imitate another writer."""
    content = path.read_bytes()
    footer_start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    assert old in content[footer_start:]
    path.write_bytes(content[:footer_start] + content[footer_start:].replace(old, new, count))


def read_values(url, column, filters=None):
    """Return a column as a list, without the cost of a Dask graph."""
    dataset = open_dataset(url, [column], filters)
    tables = [dataset.reader.read_arrow(fragment, [column]) for fragment in dataset.fragments]
    return [value for table in tables for value in table[column].to_pylist()]
