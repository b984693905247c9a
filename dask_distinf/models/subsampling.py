"""The bias of an estimator on one partition, from fits on random subsamples of its rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dask_distinf.errors import DataError
from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.folds import draw_uniform
from dask_distinf.summaries.table import Table

# Convergence rates. An estimator's variance and bias are both of order row_count ** -rate.
SQUARE_ROOT = 1.0
CUBE_ROOT = 2 / 3

# From this many rows times the partition count on, a bias of order 1 / row_count is far below the standard error.
_NEGLIGIBLE_BIAS_ROWS = 10_000


@dataclass(frozen=True, kw_only=True)
class Subsampling:
    """How a partition's rows are split to estimate the bias.

    Parameters
    ----------
    partition_count : int
        The number of partitions that are averaged.
    rate : float
        `SQUARE_ROOT` or `CUBE_ROOT`.
    subsample_count : int
        The number of disjoint subsamples of equal size.
    row_key : str, optional
        A column whose hash assigns the rows. By default `seed` and their position do.
    seed : int
    """

    partition_count: int
    rate: float = SQUARE_ROOT
    subsample_count: int = 2
    row_key: str | None = None
    seed: int = 0

    def estimate_bias(self, table: Table, estimator: Callable[[Table], Array], estimate: Array) -> Array:
        """Return the bias of `estimate`, which is `estimator(table)`."""
        if len(table) < self.subsample_count:
            raise DataError(f"It has too few rows for {self.subsample_count} subsamples.")
        subsamples = np.array_split(draw_uniform(table, self.row_key, self.seed).argsort(), self.subsample_count)
        subsample_mean = np.mean([estimator(table.take(np.sort(indices))) for indices in subsamples], axis=0)
        return (subsample_mean - estimate) / (self.subsample_count**self.rate - 1)

    def estimate_relevant_bias(
        self, table: Table, estimator: Callable[[Table], Array], estimate: Array
    ) -> Array | None:
        """Return the value for `LocalFit.bias`: zero if it is negligible, and None if a subsample has no fit."""
        if self.rate == SQUARE_ROOT and len(table) >= _NEGLIGIBLE_BIAS_ROWS * self.partition_count:
            return np.zeros(estimate.shape)
        try:
            return self.estimate_bias(table, estimator, estimate)
        except ValueError:
            return None
