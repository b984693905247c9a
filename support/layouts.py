"""Ways to distribute rows over partitions and files."""

from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np


def split_at(frame, cuts):
    """Return a Dask frame cut before these row numbers. A repeated cut gives an empty partition."""
    edges = [0, *cuts, len(frame)]
    with dask.config.set({"dataframe.convert-string": False}):
        parts = [frame.iloc[start:stop] for start, stop in zip(edges, edges[1:], strict=False)]
        return dd.from_map(lambda i: parts[i], range(len(parts)), meta=frame.iloc[:0], enforce_metadata=False)


def split_evenly(frame, count):
    return split_at(frame, np.linspace(0, len(frame), count + 1).astype(int)[1:-1])


def split_sorted(frame, by):
    """Return a Dask frame sorted by a column, in partitions of very different sizes, including zero and one."""
    n = len(frame)
    return split_at(frame.sort_values(by, kind="stable"), [0, 1, 4, max(n // 10, 4), max(n // 2, 4)])


def write_files(directory, parts):
    """Write each pandas frame as a Parquet file of `directory`, and return the directory as text."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    for i, part in enumerate(parts):
        part.to_parquet(Path(directory) / f"part-{i}.parquet", index=False)
    return str(directory)
