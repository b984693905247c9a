"""Removing single rows from a fit: small levels are pooled, and the ends of the levels are rounded."""

import math
from dataclasses import replace

import numpy as np

from dask_distinf.regression.isotonic.segments import Segments
from dask_distinf.summaries.blocks import Array

_MAX_EXACT_EXPONENT = 22  # Larger powers of ten are not exact in float64.


def pool_small_levels(levels: Segments, min_size: int) -> Segments:
    """Return levels of at least `min_size` rows each, or a single level if there are fewer rows in all.

    An end of a level that is the x of fewer than `min_size` rows moves outward to a round number. It moves at most a
    third of the way to the next level, so every row stays in its level.
    """
    if min_size == 1:
        return levels
    starts = [0]
    pooled_size = 0.0
    for index, size in enumerate(levels.observation_counts.tolist()):
        pooled_size += size
        if pooled_size >= min_size:
            starts.append(index + 1)
            pooled_size = 0.0
    pooled = levels.merge(np.array(starts[:-1] or [0]))  # The last level also takes the remainder.
    widths = pooled.high - pooled.low
    margins = np.concatenate([widths[:1], pooled.low[1:] - pooled.high[:-1], widths[-1:]]) / 3
    return replace(
        pooled,
        low=np.where(pooled.low_sizes < min_size, -round_up(-pooled.low, margins[:-1]), pooled.low) + 0.0,
        high=np.where(pooled.high_sizes < min_size, round_up(pooled.high, margins[1:]), pooled.high) + 0.0,
    )


def round_up(values: Array, margins: Array) -> Array:
    """Return for each value the number with the fewest digits that is greater, by at most its margin.

    A value is unchanged if no float64 lies within its margin.
    """
    rounded = values.copy()
    pending = np.flatnonzero(values + margins > values)
    if not len(pending):
        return rounded
    largest_exponent = min(math.ceil(math.log10((np.abs(values) + margins).max())), 308)
    for exponent in range(largest_exponent, max(math.floor(math.log10(margins[pending].min())) - 2, -308), -1):
        with np.errstate(over="ignore"):
            multiples = np.floor((values[pending] + margins[pending]) / 10.0**exponent)
        is_division_exact = -_MAX_EXACT_EXPONENT <= exponent < 0
        candidates = multiples / 10.0**-exponent if is_division_exact else multiples * 10.0**exponent
        is_valid = (values[pending] < candidates) & (candidates <= values[pending] + margins[pending])
        rounded[pending[is_valid]] = candidates[is_valid]
        pending = pending[~is_valid]
    return rounded
