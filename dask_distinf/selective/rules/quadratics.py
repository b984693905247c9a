"""Comparisons of quadratics in t. Each is a row ``(a, b, c)`` of an array, and stands for ``a + b t + c t^2``."""

from collections.abc import Iterator

import numpy as np

from dask_distinf.numerics.regions import Interval, Region, complement_region, find_leading_regions, unite_intervals
from dask_distinf.selective.rules.base import RESOLUTION, TIE_FACTOR
from dask_distinf.summaries.blocks import Array

_TOLERANCE = TIE_FACTOR - 1


def square_linear(lines: Array) -> Array:
    """Return the quadratic ``(a + b t)^2`` for each row ``(a, b)`` of `lines`."""
    offsets, slopes = lines.T
    quadratics = np.empty((len(lines), 3))
    quadratics[:, 0] = offsets * offsets
    quadratics[:, 1] = 2 * offsets * slopes
    quadratics[:, 2] = slopes * slopes
    return quadratics


def find_maximum(values: Array, priorities: Array | None = None) -> int:
    """Return the index of the maximum. Of values that tie, it is the first with the highest of `priorities`."""
    maximum = values.max()
    is_tied = values >= maximum - _TOLERANCE * abs(maximum)
    if priorities is None:
        return int(is_tied.argmax())
    return find_maximum(np.where(is_tied, priorities, -np.inf))


def find_winning_regions(quadratics: Array, indices: list[int], window: Interval) -> dict[int, Region]:
    """Return where each of the rows `indices` is the highest, by its position in `indices`; if it is anywhere."""
    leaders = quadratics.take(indices, axis=0)
    leaders[:, ::2] += _TOLERANCE * np.abs(leaders[:, ::2])
    return find_leading_regions(leaders, quadratics, window)


def iterate_upper_envelope(quadratics: Array, window: Interval) -> Iterator[tuple[int, Region]]:
    """Partition `window` by the index of the highest quadratic. An index may occur more than once."""
    pending = [window]
    while pending:
        low, high = pending.pop()
        t = (low + high) / 2
        index = find_maximum(quadratics @ np.array([1, t, t * t]))
        region = find_winning_regions(quadratics, [index], (low, high)).get(0, [])
        if not any(start < t < stop for start, stop in region):  # Rounding hides a tie.
            margin = max((high - low) / 4, RESOLUTION * max(abs(t), 1))
            region = unite_intervals([*region, (max(t - margin, low), min(t + margin, high))])
        if region != [(low, high)]:
            pending += complement_region(region, (low, high))
        yield index, region
