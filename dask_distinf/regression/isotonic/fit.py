"""The two ways to fit an isotonic curve: to all rows, and as the average of the partitions' fits."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from dask_distinf.engine.dataset import Dataset
from dask_distinf.engine.layout import LayoutCheck
from dask_distinf.errors import DataError
from dask_distinf.models.averaging import average_local_fits, require_replicates
from dask_distinf.models.local_fits import LocalFit
from dask_distinf.models.subsampling import CUBE_ROOT, Subsampling
from dask_distinf.regression.isotonic.curve import Curve
from dask_distinf.regression.isotonic.errors import estimate_std_errors
from dask_distinf.regression.isotonic.exact import PointReader, compute_overview, fit_exact_levels, fit_table_levels
from dask_distinf.regression.isotonic.pooling import pool_small_levels, round_up
from dask_distinf.regression.isotonic.segments import Segments
from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.row_counts import NanPolicy, RowCounts
from dask_distinf.summaries.table import Table

_GRID_MARGIN = 0.01  # The fraction of the feature's range by which each end of a grid may be rounded.


@dataclass(frozen=True, kw_only=True)
class IsotonicFit:
    """A fitted curve. `sizes` has the rows of each level, or for an average those of each partition."""

    curve: Curve
    std_errors: Array
    sizes: Array
    row_counts: RowCounts


def fit_global(
    dataset: Dataset, reader: PointReader, *, min_level_size: int, sigma: float | None, nan_policy: NanPolicy
) -> IsotonicFit:
    """Return the fit to all rows, which does not depend on the partitioning."""
    with dataset.cache_partitions(reader.columns, "few") as cached:
        overview = compute_overview(cached, reader, nan_policy)
        observation_count = sum(overview.partition_sizes) if reader.is_sampling else overview.total_weight
        if observation_count == 1 < min_level_size:
            raise DataError("A fit to 1 sample would store that row. Pass more rows, or min_level_size=1.")
        reader = reader._replace(
            center=reader.sign * overview.total_y / overview.total_weight,
            weight_unit=overview.total_weight / observation_count,
        )
        levels = pool_small_levels(fit_exact_levels(cached, reader, overview), min_level_size)
    return IsotonicFit(
        curve=_build_curve(levels, reader),
        std_errors=estimate_std_errors(levels, sigma),
        sizes=levels.observation_counts,
        row_counts=overview.row_counts,
    )


def fit_average(
    dataset: Dataset,
    reader: PointReader,
    *,
    min_level_size: int,
    grid: int | list[float],
    nan_policy: NanPolicy,
    check_layout: bool,
) -> IsotonicFit:
    """Return the average of the partitions' fits at the points `grid`, or at that many across the feature's range."""
    require_replicates(dataset.partition_count)
    if isinstance(grid, list):
        points = np.unique(grid)
    else:
        samples = np.array(compute_overview(dataset, reader, nan_policy).x_samples)
        ends = np.array([samples.min(), samples.max()])
        if min_level_size > 1:  # The grid would reveal the extreme rows.
            ends = round_up(ends * [-1, 1], np.full(2, _GRID_MARGIN * np.ptp(ends))) * [-1, 1]
        points = np.unique(ends[0] + np.ptp(ends) * (np.arange(grid) + 0.5) / grid)
    subsampling = Subsampling(partition_count=dataset.partition_count, rate=CUBE_ROOT)
    local_size = math.ceil(min_level_size / dataset.partition_count)  # Each value averages all partitions' levels.
    average = average_local_fits(
        dataset,
        partial(_fit_partition, reader=reader, min_level_size=local_size, subsampling=subsampling),
        LayoutCheck("method='average'", [reader.feature, reader.target], enabled=check_layout),
        nan_policy=nan_policy if isinstance(grid, list) else None,
        broadcast=(points,),
        extra_columns=[reader.weights],
        rate=CUBE_ROOT,
        needs_replicates=True,
    )
    return IsotonicFit(
        curve=Curve(reader.feature, low=points, high=points, levels=average.estimate),
        std_errors=average.compute_std_errors(),
        sizes=average.row_counts,
        row_counts=average.tally,
    )


def _build_curve(levels: Segments, reader: PointReader) -> Curve:
    means = reader.center + reader.sign * levels.totals / levels.sizes
    return Curve(reader.feature, low=levels.low, high=levels.high, levels=means)


def _fit_partition(
    table: Table, points: Array, reader: PointReader, min_level_size: int, subsampling: Subsampling
) -> LocalFit:
    def evaluate_levels(levels: Segments) -> Array:
        return _build_curve(pool_small_levels(levels, min_level_size), reader).interpolate(points)

    def fit_subsample(rows: Table) -> Array:
        return evaluate_levels(fit_table_levels(rows, reader))

    levels = fit_table_levels(table, reader)
    estimate = evaluate_levels(levels)
    bias = subsampling.estimate_relevant_bias(table, fit_subsample, estimate)
    return LocalFit(row_count=float(levels.sizes.sum()), estimate=estimate, bias=bias)
