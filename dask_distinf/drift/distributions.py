"""A column's distribution in the baseline and in one batch, in few enough bins to draw."""

import numpy as np

from dask_distinf.drift.metrics import find_quantile_bins, tabulate_bins
from dask_distinf.drift.profile import ColumnProfile
from dask_distinf.drift.result import Distribution
from dask_distinf.drift.timeline import Timeline
from dask_distinf.reporting.formatting import format_number

_MAX_BINS = 10


def compare_distributions(profile: ColumnProfile, timeline: Timeline, batch_index: int) -> Distribution | None:
    """Return the two distributions of a numeric or text column, or None for another kind or if one has no values."""
    if profile.kind not in ("numbers", "text"):
        return None
    frequencies = tabulate_bins(profile, timeline)
    counts = np.array([frequencies.counts[~timeline.is_current].sum(axis=0), frequencies.counts[batch_index]])
    if not counts.any(axis=1).all():
        return None
    fractions = counts / counts.sum(axis=1, keepdims=True)
    is_occupied = fractions.any(axis=0)
    fractions = fractions[:, is_occupied]
    points = frequencies.points[is_occupied]
    if len(points) <= _MAX_BINS:
        labels = [format_number(point) if profile.kind == "numbers" else str(point) for point in points]
    elif profile.kind == "text":  # The levels that changed most.
        order = np.argsort(-np.abs(np.sqrt(fractions[0]) - np.sqrt(fractions[1])), kind="stable")
        labels = [*map(str, points[order[: _MAX_BINS - 1]]), "(others)"]
        fractions = np.add.reduceat(fractions[:, order], np.arange(_MAX_BINS), axis=1)
    else:  # The deciles of both together, so that neither falls into one bin.
        ends = find_quantile_bins(fractions.sum(axis=0), np.arange(1, _MAX_BINS) / _MAX_BINS)
        ends = ends[ends < len(points) - 1]
        bounds = [format_number(point, 3) for point in points[ends]]
        labels = [*(f"≤ {bound}" for bound in bounds), f"> {bounds[-1]}" if bounds else "all"]
        fractions = np.add.reduceat(fractions, [0, *(ends + 1)], axis=1)
    return Distribution(tuple(labels), baseline=fractions[0], current=fractions[1])
