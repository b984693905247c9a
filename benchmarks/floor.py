"""The least that any method must do with Parquet: decode it, and multiply it by itself."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from threadpoolctl import ThreadpoolController

_ROWS_PER_PRODUCT = 125_000


def make_floor_runs(directory: str, columns: list[str]) -> dict[str, Callable[[], None]]:
    """Return functions that decode every file, and that compute the product X'X of as many rows, each on all cores."""
    paths = sorted(Path(directory).glob("*.parquet"))
    row_count = sum(pq.read_metadata(path).num_rows for path in paths)
    product_count = max(row_count // _ROWS_PER_PRODUCT, os.cpu_count())
    X = np.full((row_count // product_count, len(columns)), 0.5)
    blas = ThreadpoolController()
    schema = pq.read_schema(paths[0])
    text_columns = [name for name in columns if "string" in str(schema.field(name).type)]

    def map_on_all_cores(function: Callable, items: list) -> None:
        with blas.limit(limits=1), ThreadPoolExecutor(os.cpu_count()) as executor:
            list(executor.map(function, items))

    def decode_file(path: Path) -> None:
        """One column at a time, with text as dictionary codes, is the fastest way that we know."""
        with pq.ParquetFile(path, pre_buffer=False, read_dictionary=text_columns) as parquet:
            _ = [parquet.reader.read_column(schema.get_field_index(name)) for name in columns]

    return {
        "decode": lambda: map_on_all_cores(decode_file, paths),
        "BLAS": lambda: map_on_all_cores(lambda _: X.T @ X, [0] * product_count),
    }
