"""Simulated rows for the mean tests and discriminants, in partitions in memory so that thousands of fits are quick."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from dask_distinf.engine.dataset import Dataset, Schema
from dask_distinf.engine.sources import InMemorySource
from dask_distinf.summaries.table import Table


def make_vector_dataset(X: np.ndarray, parts: int | Sequence[int] = 1, **others: np.ndarray) -> Dataset:
    """Return the rows of `X` as the vector column "x", with `others`, in `parts` equal partitions or cut at rows."""
    edges = np.linspace(0, len(X), parts + 1).astype(int) if isinstance(parts, int) else [0, *parts, len(X)]
    vectors = pa.FixedSizeListArray.from_arrays(np.ascontiguousarray(X, dtype=float).ravel(), X.shape[1])
    columns = {"x": vectors, **others}
    tables = [
        Table({name: values[start:stop] for name, values in columns.items()}.get, stop - start, index)
        for index, (start, stop) in enumerate(zip(edges, edges[1:], strict=False))
    ]
    schema = Schema(columns=tuple(columns), partition_count=len(tables), vector_lengths={"x": X.shape[1]})
    return Dataset.from_source(InMemorySource(tables), schema)


def simulate_rejections(compute_pvalue: Callable[[np.random.Generator], float], draw_count: int = 600) -> np.ndarray:
    """Return for each of `draw_count` seeded draws whether its p-value is below 0.05."""
    return np.array([compute_pvalue(np.random.default_rng([0, draw])) for draw in range(draw_count)]) < 0.05
