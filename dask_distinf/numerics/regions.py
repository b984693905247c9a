"""Sets on the real line, as sorted lists of disjoint intervals, and the sets where inequalities hold."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from numba import njit
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Interval = tuple[float, float]
Region = list[Interval]

LINE: Interval = (-math.inf, math.inf)

# For a function that only compiled code calls. It compiles faster without a Python wrapper.
inner = njit(nogil=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)

_TIE_TOLERANCE = 1e-7
_HALF_STEP = 0.25
_NO_DOMAINS = np.empty((0, 2))
_ZERO = np.zeros((1, 3))


def unite_intervals(intervals: Iterable[Interval]) -> Region:
    """Return the points in any of the intervals, which may overlap, be empty, or come in any order.

    >>> unite_intervals([(3, 4), (0, 2), (1, 3), (9, 8)])
    [(0, 4)]
    """
    merged: Region = []
    for low, high in sorted(intervals):
        if low >= high:
            continue
        if merged and low <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], high)
        else:
            merged.append((low, high))
    return merged


def intersect_regions(first: Region, second: Region) -> Region:
    return [(max(a, c), min(b, d)) for a, b in first for c, d in second if a < d and c < b]


def complement_region(region: Region, window: Interval = LINE) -> Region:
    edges = [-math.inf, *(edge for interval in region for edge in interval), math.inf]
    return intersect_regions(unite_intervals(zip(edges[::2], edges[1::2], strict=True)), [window])


def shift_region(region: Region, offset: float) -> Region:
    return [(low + offset, high + offset) for low, high in region]


def break_boundary_ties(region: Region) -> Region:
    """Move out any limit of an event, in standard errors from the observed estimate, that lies on the estimate.

    Only a tie in discrete data puts a limit there. The observed value then stands for a step of such data, and not
    for a point with an empty tail, which would give a p-value of zero and an unbounded interval.

    >>> break_boundary_ties([(0.0, 3.0)])
    [(-0.25, 3.0)]
    """
    adjacent = [(low, high) for low, high in region if low < _TIE_TOLERANCE and high > -_TIE_TOLERANCE]
    below = -_TIE_TOLERANCE if adjacent and adjacent[0][0] < -_TIE_TOLERANCE else -_HALF_STEP
    above = _TIE_TOLERANCE if adjacent and adjacent[-1][1] > _TIE_TOLERANCE else _HALF_STEP
    return unite_intervals([*region, (below, above)])


def solve_linear_inequalities(rows: Floats, window: Interval = LINE) -> Region:
    """Return where in the window ``a + b t >= 0`` holds for each row ``(a, b)``."""
    low, high = _find_linear_bounds(np.ascontiguousarray(rows), float(window[0]), float(window[1]))
    return [(low, high)] if low < high else []


@njit(cache=True, nogil=True)
def _find_linear_bounds(rows: Floats, low: float, high: float) -> Interval:
    for i in range(len(rows)):
        if rows[i, 1] > 0:
            low = max(low, -rows[i, 0] / rows[i, 1])
        elif rows[i, 1] < 0:
            high = min(high, -rows[i, 0] / rows[i, 1])
        elif rows[i, 0] < 0:
            return high, high
    return low, high


def solve_quadratic_inequalities(rows: Floats, window: Interval = LINE, domains: Floats | None = None) -> Region:
    """Return where in the window ``a + b t + c t^2 >= 0`` holds for each row ``(a, b, c)``.

    With `domains`, each row applies only on its interval.

    >>> solve_quadratic_inequalities(np.array([[-1.0, 0, 1], [9, 0, -1]]))
    [(-3.0, -1.0), (1.0, 3.0)]
    """
    domains = _NO_DOMAINS if domains is None else np.ascontiguousarray(domains)
    return find_leading_regions(_ZERO, -rows, window, domains).get(0, [])


def find_leading_regions(
    candidates: Floats, competitors: Floats, window: Interval, domains: Floats = _NO_DOMAINS
) -> dict[int, Region]:
    """Return where in the window each of some quadratics is at least as high as all `competitors`, by its row."""
    intervals = np.empty((len(candidates) * (2 * len(competitors) + 1), 3))
    arrays = np.ascontiguousarray(candidates), np.ascontiguousarray(competitors), domains
    count = _cut_regions(*arrays, float(window[0]), float(window[1]), intervals)
    regions = defaultdict(list)
    for low, high, candidate in sorted(intervals[:count].tolist()):
        regions[int(candidate)].append((low, high))
    return regions


@inner
def _find_negative_intervals(a: float, b: float, c: float) -> tuple[float, float, float, float]:
    """Return two intervals, either of which may be empty, on which ``a + b t + c t^2 < 0``."""
    inf = math.inf
    discriminant = b * b - 4 * a * c
    if c == 0 and b != 0:
        return (-inf, -a / b, inf, inf) if b > 0 else (-a / b, inf, inf, inf)
    if discriminant <= 0:
        return (-inf, inf, inf, inf) if a < 0 or c < 0 else (inf, inf, inf, inf)
    q = -0.5 * (b + math.copysign(math.sqrt(discriminant), b))
    first = min(q / c, a / q)
    second = max(q / c, a / q)
    return (first, second, inf, inf) if c > 0 else (-inf, first, second, inf)


@njit(cache=True, nogil=True)
def _cut_regions(
    candidates: Floats, competitors: Floats, domains: Floats, low: float, high: float, intervals: Floats
) -> int:
    """For each candidate, cut from the window where a competitor is higher. Output rows are (low, high, k)."""
    count = 0
    for k in range(len(candidates)):
        first = count
        count = count + 1
        intervals[first, 0] = low
        intervals[first, 1] = high
        intervals[first, 2] = k
        for i in range(len(competitors)):
            a = candidates[k, 0] - competitors[i, 0]
            b = candidates[k, 1] - competitors[i, 1]
            c = candidates[k, 2] - competitors[i, 2]
            parts = _find_negative_intervals(a, b, c)
            for side in (0, 2):
                start = parts[side]
                stop = parts[side + 1]
                if len(domains):
                    start = max(start, domains[i, 0])
                    stop = min(stop, domains[i, 1])
                for j in range(count - 1, first - 1, -1):
                    if start >= stop or intervals[j, 1] <= start or stop <= intervals[j, 0]:
                        continue
                    if stop < intervals[j, 1]:
                        intervals[count, 0], intervals[count, 1], intervals[count, 2] = stop, intervals[j, 1], k
                        count += 1
                    intervals[j, 1] = start
                    if start <= intervals[j, 0]:
                        count -= 1
                        intervals[j, 0], intervals[j, 1] = intervals[count, 0], intervals[count, 1]
            if count == first:
                break
    return count


def solve_trigonometric_inequalities(rows: Floats) -> Region:
    """Return where in (-pi/2, pi/2) ``a + b sin(t) + c cos(t) >= 0`` holds for each row ``(a, b, c)``."""
    a, b, c = rows.T
    in_half_tangent = np.column_stack([a + c, 2 * b, a - c])
    return [
        (2 * math.atan(low), 2 * math.atan(high))
        for low, high in solve_quadratic_inequalities(in_half_tangent, (-1, 1))
    ]
