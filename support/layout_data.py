"""Simulated partitions for the layout check."""

import numpy as np

from dask_distinf.engine.layout import LayoutCheck, PartitionMoments
from dask_distinf.errors import LayoutError
from dask_distinf.summaries.column_moments import ColumnMoments
from dask_distinf.summaries.terms import Term

PARTITION_SIZES = {
    "2 x 30": [30] * 2,
    "8 x 60": [60] * 8,
    "200 x 3": [3] * 200,
    "1 to 1,000": [1, 2, 5, 20, 100, 1000],
    "40 x 50": [50] * 40,
}


def draw_columns(rng, row_count):
    """Return a Gaussian, a lognormal, a rare binary, a Cauchy and a balanced binary column."""
    return np.column_stack(
        [
            rng.normal(size=row_count),
            rng.lognormal(0, 2, row_count),
            rng.random(row_count) < 0.02,
            rng.standard_cauchy(row_count),
            rng.random(row_count) < 0.5,
        ]
    )


def is_refused(X, sizes):
    """Return whether the check refuses `X` in partitions of `sizes`, whose moments are computed all at once."""
    starts = np.cumsum([0, *sizes[:-1]])
    counts = np.array(sizes, dtype=float)[:, None]
    means = np.add.reduceat(X, starts) / counts
    deviations = X - np.repeat(means, sizes, axis=0)
    squares = deviations**2
    moments = ColumnMoments(
        terms=tuple(Term(f"x{j}") for j in range(X.shape[1])),
        labels=(None,) * len(sizes),
        bucket_counts=counts,
        bucket_means=means[:, None],
        squares=np.add.reduceat(squares, starts),
        cubes=np.add.reduceat(squares * deviations, starts),
        fourths=np.add.reduceat(squares**2, starts),
        minima=np.minimum.reduceat(X, starts),
        maxima=np.maximum.reduceat(X, starts),
    )
    try:
        LayoutCheck("", []).validate_moments(PartitionMoments(np.arange(len(sizes)), moments))
    except LayoutError:
        return True
    return False
