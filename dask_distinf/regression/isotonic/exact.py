"""The exact isotonic fit on any partitioning, in two rounds.

Rows that the fit to a range of x pools into one level are also pooled in the fit to all rows. So the first round
chooses ranges of about equal size. In the second, each range gathers its rows, fits them, and returns its levels.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dask_distinf.engine.dataset import Dataset
from dask_distinf.engine.reduction import Reduction, Shuffle
from dask_distinf.errors import DataError
from dask_distinf.models.averaging import select_complete_rows
from dask_distinf.regression.isotonic.segments import Points, Segments, find_value_starts, fit_levels
from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.moments_request import get_row_weights
from dask_distinf.summaries.row_counts import NanPolicy, RowCounts
from dask_distinf.summaries.table import Table

_MIN_RANGE_ROWS = 400_000
_MAX_RANGE_ROWS = 10_000_000
_PREFERRED_RANGE_COUNT = 16
_SAMPLE_SIZE = 16  # The values of x that each partition sends as candidates for the ends of ranges.
_SEGMENT_COST = 5  # The bytes of a segment, in rows.


class PointReader(NamedTuple):
    """Reads `Points` whose y is ``sign * (target - center)``, so that the fit is increasing."""

    feature: str
    target: str
    weights: str | None
    sign: int
    center: float = 0.0
    is_sampling: bool = False
    weight_unit: float = 1.0  # The weights are divided by it.

    @property
    def columns(self) -> list[str]:
        return [self.feature, self.target, *([self.weights] if self.weights else [])]

    def read_points(self, table: Table) -> tuple[Points, RowCounts]:
        """Return the complete rows whose weight is not zero."""
        table, row_counts = select_complete_rows(table, self.columns)
        if not len(table):
            return Points(np.zeros(0), np.zeros(0)), row_counts
        x = table.get_numbers(self.feature).astype(float, copy=False)
        y = table.get_numbers(self.target).astype(float, copy=False)
        if x.ndim > 1 or y.ndim > 1:
            raise DataError(f"{self.feature!r} and {self.target!r} must hold single numbers, not vectors.")
        y = y - self.center if self.sign > 0 else self.center - y
        if not self.weights:
            return Points(x, y), row_counts
        weights = get_row_weights(table, self.weights).astype(float)
        if not self.is_sampling and (weights % 1).any():
            raise DataError(f"With weight_type='frequency', the weights in {self.weights!r} must be integers.")
        return Points(x, y, weights / self.weight_unit, self.is_sampling).take(np.flatnonzero(weights)), row_counts

    def require_weight(self, total_weight: float) -> None:
        """Raise `DataError` if `total_weight` is zero."""
        if not total_weight:
            raise DataError(f"Every row has a weight of zero in {self.weights!r}.")


class Overview(NamedTuple):
    """The result of the first round. The lists have an entry for each partition that has rows."""

    row_counts: RowCounts
    total_weight: float
    total_y: float
    partition_sizes: list[int]
    x_samples: list[Array]  # The smallest x, a systematic sample, and the largest x.


def compute_overview(dataset: Dataset, reader: PointReader, nan_policy: NanPolicy) -> Overview:
    """Run the first round."""
    overview: Overview = dataset.run(Reduction(reader.columns, _compute_partition_overview, broadcast=(reader,)))
    overview.row_counts.enforce(nan_policy)
    reader.require_weight(overview.total_weight)
    return overview


def _compute_partition_overview(table: Table, reader: PointReader) -> Overview:
    points, row_counts = reader.read_points(table)
    x = points.x
    if not len(x):
        return Overview(row_counts, total_weight=0.0, total_y=0.0, partition_sizes=[], x_samples=[])
    return Overview(
        row_counts,
        total_weight=float(len(x) if points.weights is None else points.weights.sum()),
        total_y=float(points.totals.sum()),
        partition_sizes=[len(x)],
        x_samples=[np.concatenate([[x.min()], x[np.arange(_SAMPLE_SIZE) * len(x) // _SAMPLE_SIZE], [x.max()]])],
    )


def fit_table_levels(table: Table, reader: PointReader) -> Segments:
    """Return the levels of the fit to one partition's rows."""
    points, _ = reader.read_points(table)
    reader.require_weight(len(points.x))
    return fit_levels([points.sort_by_x()])


def fit_exact_levels(dataset: Dataset, reader: PointReader, overview: Overview) -> Segments:
    """Run the second round, and return the levels of the fit to all rows."""
    if dataset.partition_count == 1:
        return dataset.run(Reduction(reader.columns, fit_table_levels, broadcast=(reader,)))
    cuts = _choose_cuts(overview)
    shuffle = Shuffle(bucket_count=len(cuts) + 1, finalize=_fit_range)
    return fit_levels(
        dataset.run(Reduction(reader.columns, _split_by_range, broadcast=(reader, cuts), shuffle=shuffle))
    )


def _choose_cuts(overview: Overview) -> Array:
    """Return values of x that cut the rows into ranges of about equal size."""
    row_count = sum(overview.partition_sizes)
    range_count = max(min(row_count // _MIN_RANGE_ROWS, _PREFERRED_RANGE_COUNT), row_count // _MAX_RANGE_ROWS, 1)
    samples = np.array(overview.x_samples)[:, 1:-1].ravel()
    weights = np.repeat(overview.partition_sizes, _SAMPLE_SIZE)
    fractions = np.arange(1, range_count) / range_count
    return np.unique(np.quantile(samples, fractions, weights=weights, method="inverted_cdf"))


def _split_by_range(table: Table, reader: PointReader, cuts: Array) -> dict[int, list[Points | Segments]]:
    """Return a partition's rows by range. Rows with the same x are sent as one segment, if that saves bytes."""
    points = reader.read_points(table)[0].sort_by_x()
    value_count = 1 + np.count_nonzero(points.x[1:] != points.x[:-1])
    rows = points.merge(find_value_starts(points.x)) if _SEGMENT_COST * value_count < len(points.x) else points
    bounds = pairwise([0, *rows.low.searchsorted(cuts), len(rows.low)])
    return {
        index: [rows.take(slice(start, stop))] if start < stop else [] for index, (start, stop) in enumerate(bounds)
    }


def _fit_range(parts: list[Points | Segments]) -> list[Segments]:
    return [fit_levels(parts)] if parts else []
