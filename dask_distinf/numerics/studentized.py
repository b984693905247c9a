"""Truncated distributions for an estimated noise level, and for several estimates.

Coordinates are as in `truncated`.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from numba import njit
from scipy.special import gammainc, gammaln

from dask_distinf.numerics.regions import (
    Floats,
    Interval,
    Region,
    break_boundary_ties,
    complement_region,
    inner,
    intersect_regions,
    solve_linear_inequalities,
    solve_trigonometric_inequalities,
    unite_intervals,
)
from dask_distinf.numerics.tails import UNDERFLOW, log_chi2_sf, log_f_sf, sum_series
from dask_distinf.numerics.truncated import (
    NEAR_ZERO,
    TruncatedNormal,
    compute_log_probabilities,
    log_sum,
    scaled_log_tails,
)

# With more degrees of freedom a standard error counts as known, which takes under 0.1 points off any coverage.
KNOWN_DF = 500


@lru_cache(256)
def _get_chi_squared_nodes(df: float) -> Floats:
    """Return the Gauss nodes and log weights for the mean of a function of chi-squared over its degrees of freedom."""
    steps = np.arange(math.ceil(2.5 + 30 / df))
    off_diagonal = np.diag(np.sqrt(steps * (steps + df / 2 - 1))[1:], -1)  # Laguerre's recurrence.
    nodes, vectors = np.linalg.eigh(np.diag(2 * steps + df / 2) + off_diagonal)
    return np.column_stack([nodes * 2 / df, np.log(vectors[0] ** 2 + 1e-300)])


def average_over_scale(log_p: Callable[[float], float], df: float) -> float:
    """Return the log of the mean of a p-value over f, the estimated standard error as a multiple of the true one.

    `log_p(f)` is the log p-value if f were known, and ``df * f^2`` is chi-squared. This turns a normal tail into
    Student's, a chi-squared tail into Fisher's, and the exponential tail past a far limit into that of F(2, df).

    >>> round(math.exp(average_over_scale(lambda f: -3 * f**2, 10)), 4)
    0.0954
    """
    if df > KNOWN_DF:
        return log_p(1.0)
    # The p-value is about exp(-steepness * f^2 / 2). The nodes move to where its product with the density is large.
    shrink = 1.0
    steepness = 0.0
    for _ in range(2):
        steepness = max(2 * (log_p(math.sqrt(shrink) / 2) - log_p(math.sqrt(shrink))) / (0.75 * shrink), 0.0)
        shrink = df / (df + steepness)
    terms = [
        w + log_p(math.sqrt(x * shrink)) + steepness * x * shrink / 2 for x, w in _get_chi_squared_nodes(df).tolist()
    ]
    return min(float(np.logaddexp.reduce(terms)) + df / 2 * math.log(shrink), 0.0)


@inner
def _compute_log_tail(region: Floats, mean: float, factor: float, above: bool) -> float:
    lower, upper = scaled_log_tails(region, mean, factor)
    return -log_sum(0.0, lower - upper if above else upper - lower)


@njit(cache=True, nogil=True)
def _average_log_tail(region: Floats, mean: float, above: bool, df: float, nodes: Floats) -> float:
    """`average_over_scale` for a tail of a truncated normal. Finding an interval's ends asks for dozens of these."""
    factor = 1.0
    steepness = 0.0
    total = -math.inf
    for _ in range(2):
        decrease = _compute_log_tail(region, mean, factor / 2, above) - _compute_log_tail(region, mean, factor, above)
        steepness = 2 * decrease / (0.75 * factor * factor) if decrease > 0 else 0.0
        factor = math.sqrt(df / (df + steepness))
    for i in range(len(nodes)):
        square = nodes[i, 0] * factor * factor
        total = log_sum(
            total, nodes[i, 1] + _compute_log_tail(region, mean, math.sqrt(square), above) + steepness * square / 2
        )
    return total + df * math.log(factor)


class Studentized:
    """A truncated normal whose standard error is estimated: its tails are averaged over the true one."""

    def __init__(self, known: TruncatedNormal, df: float) -> None:
        self.known = known
        self.df = float(df)

    def average_log_p(self, log_p: Callable[[TruncatedNormal, float], float], mean: float) -> float:
        """Return the average of ``log_p(distribution, mean)``, a log p-value for a known standard error."""
        return average_over_scale(lambda factor: log_p(self.known.rescale(factor), mean * factor), self.df)

    def compute_log_tails(self, mean: float) -> tuple[float, float]:
        lower, upper = self.known.compute_log_tails(mean)
        if self.known.blur:
            smaller = self.average_log_p(
                lambda distribution, mean: compute_log_probabilities(distribution, mean)[upper < lower], mean
            )
        else:
            smaller = _average_log_tail(
                self.known.region, float(mean), upper < lower, self.df, _get_chi_squared_nodes(self.df)
            )
        larger = math.log1p(-min(math.exp(smaller), 1 - 1e-16))
        return (larger, smaller) if upper < lower else (smaller, larger)

    def find_window(self, mean: float) -> Interval:
        """Return the window of the known distribution, at a standard error so large that it has negligible weight."""
        factor = math.sqrt(self.df / (self.df + 10 - 2 * min(compute_log_probabilities(self.known, mean))))
        low, high = self.known.rescale(factor).find_window(mean * factor)
        return low / factor, high / factor


def studentize(distribution: TruncatedNormal, df: float) -> TruncatedNormal | Studentized:
    """Allow for the `df` degrees of freedom of the standard error, if they are few enough to matter."""
    return distribution if df > KNOWN_DF else Studentized(distribution, df)


def log_t_sf(t: float, df: float) -> float:
    """Return the log of the upper tail of Student's t, also where that tail underflows."""
    log_tail = log_f_sf(t * t, 1, df) - math.log(2)
    return log_tail if t > 0 else math.log1p(-math.exp(log_tail))


class TruncatedT:
    """Student's t on `df` degrees of freedom, truncated to a union of polygons.

    The polygons lie in the plane of x, the estimate, and w, the residuals' norm in units of its observed root mean
    square. Each is an array of rows with ``row @ (1, x, w) >= 0``. Given the mean, the data keep their distance from
    (mean, 0), and so lie on a half circle, whose angle is the t statistic's arctangent up to scale.
    """

    def __init__(self, polygons: Sequence[Floats], df: float, max_mean: float) -> None:
        self.polygons = polygons
        self.df = df
        self.max_mean = max_mean
        on_line = unite_intervals(
            part for rows in polygons for part in solve_linear_inequalities(rows @ [[1, 0], [0, 1], [df**0.5, 0]])
        )
        self._ties = [
            (a, b) for low, high in break_boundary_ties(on_line) for a, b in complement_region(on_line, (low, high))
        ]

    def compute_log_tails(self, mean: float) -> tuple[float, float]:
        mean = min(max(mean, -self.max_mean), self.max_mean)
        root = math.sqrt(self.df)
        radius = math.hypot(mean, root)
        to_arc = np.array([[1, 0, 0], [mean, radius, 0], [0, 0, radius]])
        arcs = [arc for rows in self.polygons for arc in solve_trigonometric_inequalities(rows @ to_arc)]
        near = NEAR_ZERO[1] * max(abs(mean), 1)
        region = [(root * math.tan(a), root * math.tan(b)) for a, b in arcs]
        region = unite_intervals([*region, (-mean - near, near - mean), *((a - mean, b - mean) for a, b in self._ties)])
        return _compute_region_log_tails(
            region, -mean, 0.0, lambda t: log_t_sf(-t, self.df), lambda t: log_t_sf(t, self.df)
        )


class TruncatedChi:
    """The norm of a standard normal vector of `df` entries, observed at `norm` and truncated to a region about that."""

    def __init__(self, region: Region, df: int, norm: float) -> None:
        self.region = break_boundary_ties(region)
        self.half_df = df / 2
        self.norm = norm

    def log_p_value(self, factor: float = 1.0) -> float:
        """Return the log p-value if the true standard errors are the assumed ones over `factor`."""
        region = [(max(a + self.norm, 0) * factor, (b + self.norm) * factor) for a, b in self.region if b > -self.norm]
        lower, upper = _compute_region_log_tails(
            region, self.norm * factor, math.sqrt(2 * self.half_df), self._log_cdf, self._log_sf
        )
        return float(upper - np.logaddexp(lower, upper))

    def _log_sf(self, norm: float) -> float:
        return log_chi2_sf(norm**2, 2 * self.half_df)

    def _log_cdf(self, norm: float) -> float:
        x = norm**2 / 2
        if (tail := gammainc(self.half_df, x)) > UNDERFLOW or x == 0:
            return math.log(tail) if tail else -math.inf
        return (
            self.half_df * math.log(x)
            - x
            - gammaln(self.half_df + 1)
            + math.log(sum_series(lambda i: x / (self.half_df + 1 + i)))
        )


def _compute_region_log_tails(
    region: Region, observed: float, middle: float, log_cdf: Callable[[float], float], log_sf: Callable[[float], float]
) -> tuple[float, float]:
    """Return the log masses of `region` below and above `observed`. Each interval uses the nearer tail."""

    def compute_log_mass(side: Region) -> float:
        ends = [
            (log_cdf(b), log_cdf(a))
            for a, b in intersect_regions(intersect_regions(region, side), [(-math.inf, middle)])
        ]
        ends += [
            (log_sf(a), log_sf(b)) for a, b in intersect_regions(intersect_regions(region, side), [(middle, math.inf)])
        ]
        masses = [log_outer + math.log(max(-math.expm1(log_inner - log_outer), 1e-17)) for log_outer, log_inner in ends]
        return float(np.logaddexp.reduce(masses, initial=-math.inf))

    return compute_log_mass([(-math.inf, observed)]), compute_log_mass([(observed, math.inf)])
