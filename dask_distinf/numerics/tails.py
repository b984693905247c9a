"""The logs of upper tails, which stay accurate where the tail itself underflows."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaln, chdtrc, fdtrc, log_ndtr, stdtr

UNDERFLOW = 1e-280


def sum_series(ratio: Callable[[int], float]) -> float:
    """Sum the first terms of a series that starts at one, given the ratio of each term to the one before."""
    return 1 + float(np.cumprod([ratio(i) for i in range(30)]).sum())


def log_chi2_sf(x: float, df: float) -> float:
    """Return the log probability that a chi-squared exceeds `x`.

    >>> round(log_chi2_sf(4000, 2), 6)
    -2000.0
    """
    if (tail := chdtrc(df, max(x, 0))) > UNDERFLOW or x == math.inf:
        return math.log(tail) if tail else -math.inf
    shape = df / 2
    x = x / 2
    return (shape - 1) * math.log(x) - x - math.lgamma(shape) + math.log(sum_series(lambda i: (shape - 1 - i) / x))


def log_f_sf(x: float, numerator_df: float, denominator_df: float) -> float:
    """Return the log probability that an F ratio exceeds `x`."""
    if (tail := fdtrc(numerator_df, denominator_df, max(x, 0))) > UNDERFLOW or x == math.inf:
        return math.log(tail) if tail else -math.inf
    above = numerator_df / 2
    below = denominator_df / 2
    odds = denominator_df / (numerator_df * x)
    log_factor = -below * math.log1p(1 / odds) - (above - 1) * math.log1p(odds) - betaln(below, above)
    return log_factor + math.log(sum_series(lambda i: odds * (above - 1 - i) / (below + 1 + i)) / below)


def log_t_two_sided(t: NDArray[Any], df: NDArray[Any]) -> NDArray[Any]:
    """Return, for each entry, the log probability that Student's t is further from zero."""
    magnitude = np.abs(t)
    tails = 2 * stdtr(df, -magnitude)
    logs = np.log(np.maximum(tails, UNDERFLOW))
    for j in np.flatnonzero(tails <= UNDERFLOW):
        square = float(magnitude[j]) * float(magnitude[j])
        logs[j] = log_f_sf(square, 1, df[j]) if df[j] < math.inf else math.log(2) + log_ndtr(-magnitude[j])
    return logs
