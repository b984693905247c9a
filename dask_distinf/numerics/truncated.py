"""The distribution of an estimate given that it was selected, with tails in log space.

Throughout, the estimate is measured in standard errors from its observed value. So it is observed at zero, and its
density before selection is taken as ``exp(mean * x - x^2 / 2)``, which keeps its digits however far off the mean is.
"""

import math
from typing import Protocol, Self

import numpy as np
from numba import njit

from dask_distinf.numerics.regions import Floats, Interval, Region, inner, unite_intervals

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(10)
_LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)
_MAX_PANELS = 300  # Reached only where rounding has made the density noisy.
_NEGLIGIBLE = math.log(1e-10)

# Keeps both tails above zero where rounding puts the estimate on or past a limit.
NEAR_ZERO: Interval = (-1e-9, 1e-9)


class Distribution(Protocol):
    def compute_log_tails(self, mean: float) -> tuple[float, float]:
        """Return the log masses below and above the observed value, up to a shared constant."""


def compute_log_probabilities(distribution: Distribution, mean: float) -> tuple[float, float]:
    """Return the log probabilities of falling below and above the observed value."""
    lower, upper = distribution.compute_log_tails(mean)
    log_total = math.log1p(math.exp(-abs(upper - lower)))
    return min(lower - upper, 0.0) - log_total, min(upper - lower, 0.0) - log_total


class TruncatedNormal:
    """A normal of unit variance, truncated to a region."""

    blur = 0.0

    def __init__(self, region: Region) -> None:
        self.region = np.array(unite_intervals([*region, NEAR_ZERO]), dtype=np.float64)

    def rescale(self, factor: float) -> Self:
        """Return the distribution in units of a true standard error that is the assumed one over `factor`."""
        distribution = object.__new__(type(self))
        distribution.region = self.region * factor
        distribution.blur = self.blur
        return distribution

    def compute_log_tails(self, mean: float) -> tuple[float, float]:
        """Return the log masses below and above the observed value, up to a shared constant."""
        return scaled_log_tails(self.region, float(mean), 1.0)

    def integrate(self, mean: float, low: float, high: float) -> tuple[float, float]:
        """Return the log mass between two points, up to the same constant, and the center of that mass."""
        return _integrate_region(self.region, self.blur, mean, low, high)

    def find_window(self, mean: float) -> Interval:
        """Return a window outside which the region changes neither tail by a part in 1e10."""
        lower, upper = self.compute_log_tails(mean)
        scale = math.hypot(1, self.blur)
        below = mean * mean - 2 * (lower + _NEGLIGIBLE)
        above = mean * mean - 2 * (upper + _NEGLIGIBLE)
        return mean - scale * math.sqrt(max(below, 1)), mean + scale * math.sqrt(max(above, 1))


class BlurredNormal(TruncatedNormal):
    """A normal of unit variance, given that its sum with independent normal noise of scale `blur` is in a region."""

    def __init__(self, region: Region, blur: float) -> None:
        # Far from the mean, the bounds of a very short interval would round to one value.
        self.region = np.array([(a, max(b, a + 1e-8 * (1 + abs(a)))) for a, b in region], dtype=float)
        self.blur = blur

    def compute_log_tails(self, mean: float) -> tuple[float, float]:
        return self.integrate(mean, -math.inf, 0.0)[0], self.integrate(mean, 0.0, math.inf)[0]


@inner
def log_sum(first: float, second: float) -> float:
    larger, smaller = (first, second) if first > second else (second, first)
    return larger if smaller == -math.inf else larger + math.log1p(math.exp(smaller - larger))


@inner
def _compute_log_mills_ratio(x: float) -> float:
    """Return the log of the normal's upper tail over its density, for x >= 0."""
    if x < 30:
        return math.log(0.5 * math.erfc(x / math.sqrt(2))) + 0.5 * x * x + _LOG_ROOT_2PI
    r = 1 / (x * x)
    return math.log((1 - r * (1 - 3 * r * (1 - 5 * r * (1 - 7 * r * (1 - 9 * r))))) / x)


@inner
def _compute_log_mass(low: float, high: float, mean: float) -> float:
    """Return the log of the integral of ``exp(mean * x - x^2 / 2)`` from `low` to `high`."""
    if high <= mean:
        low, high, mean = -high, -low, -mean
    width = high - low
    middle = 0.5 * (low + high)
    if width * (1 + abs(middle - mean)) < 1e-3:
        return middle * (mean - 0.5 * middle) + math.log(width * (1 + width**2 * ((middle - mean) ** 2 - 1) / 24))
    if low < mean:
        probability = 0.5 * (math.erf((high - mean) / math.sqrt(2)) + math.erf((mean - low) / math.sqrt(2)))
        return 0.5 * mean * mean + _LOG_ROOT_2PI + math.log(probability)
    near = _compute_log_mills_ratio(low - mean)
    beyond = -math.inf if high == math.inf else _compute_log_mills_ratio(high - mean) - near - width * (middle - mean)
    return low * (mean - 0.5 * low) + near + math.log(-math.expm1(beyond))


@njit(cache=True, nogil=True)
def scaled_log_tails(region: Floats, mean: float, factor: float) -> tuple[float, float]:
    """`TruncatedNormal.compute_log_tails`, with the region and the mean multiplied by `factor`."""
    lower = upper = -math.inf
    for i in range(len(region)):
        low = region[i, 0] * factor
        high = region[i, 1] * factor
        if low < 0:
            lower = log_sum(lower, _compute_log_mass(low, high if high < 0 else 0.0, mean * factor))
        if high > 0:
            upper = log_sum(upper, _compute_log_mass(low if low > 0 else 0.0, high, mean * factor))
    return lower, upper


@inner
def _compute_log_density(x: float, mean: float, start: float, stop: float, blur: float) -> float:
    density = x * (mean - 0.5 * x)
    if blur == 0 or min(x - start, stop - x) > 9 * blur:
        return density
    return density + _compute_log_mass((start - x) / blur, (stop - x) / blur, 0.0) - _LOG_ROOT_2PI


@njit(cache=True, nogil=True)
def _integrate_region(region: Floats, blur: float, mean: float, low: float, high: float) -> tuple[float, float]:
    """Each interval's part of the density is log-concave: lay Gauss panels outwards from near its mode."""
    log_mass = -math.inf
    center = 0.0
    for i in range(len(region)):
        start = region[i, 0]
        stop = region[i, 1]
        left, right = (low, high) if blur > 0 else (max(low, start), min(high, stop))
        if left >= right:
            continue
        mode = min(max(mean + (min(max(mean, start), stop) - mean) / (1 + blur * blur), left), right)
        peak = _compute_log_density(mode, mean, start, stop, blur)
        if peak < log_mass - 60:
            continue
        mass = moment = 0.0
        for end in (left, right):
            x = mode
            height = peak
            width = 1.0
            for _ in range(_MAX_PANELS):
                if x == end or not height > peak - 32:
                    break
                width = min(2 * width, 3.0)
                if blur > 0:  # Short panels near and past the interval's ends, where the density bends sharply.
                    width = min(width, max(3 * blur / math.hypot(1, blur), 0.5 * min(x - start, stop - x)))
                while True:
                    next_x = min(max(end, x - width), x + width)
                    new_height = _compute_log_density(next_x, mean, start, stop, blur)
                    if next_x == x or abs(new_height - height) <= 9:
                        break
                    width *= 0.5
                if next_x == x:
                    break
                half = 0.5 * (next_x - x)
                for node in range(len(_NODES)):
                    point = x + half * (1 + _NODES[node])
                    weight = (
                        abs(half)
                        * _WEIGHTS[node]
                        * math.exp(_compute_log_density(point, mean, start, stop, blur) - peak)
                    )
                    mass = mass + weight
                    moment = moment + weight * (point - mode)
                x = next_x
                height = new_height
        if mass > 0:
            interval_log_mass = peak + math.log(mass)
            log_mass = log_sum(log_mass, interval_log_mass)
            center += math.exp(interval_log_mass - log_mass) * (mode + moment / mass - center)
    return log_mass, center
