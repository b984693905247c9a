"""Selective inference for any normal vector, given an event that the user describes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import FiniteFloat

from dask_distinf.base.validation import Probability, validate_arguments
from dask_distinf.errors import ParameterError
from dask_distinf.numerics.pivots import Alternative, EqualTailed, apply_pivot
from dask_distinf.numerics.regions import Interval, Region, intersect_regions
from dask_distinf.selective.inference.joint_tests import compute_chi_test
from dask_distinf.selective.rules.custom import Constraints, QuadraticConstraint, search_region, validate_array
from dask_distinf.summaries.blocks import Array


@dataclass(frozen=True)
class SelectiveTestResult:
    """The result of `selective_test`.

    Attributes
    ----------
    statistic : float
        The z-score of one contrast, or the Wald norm of several.
    log_pvalue, pvalue : float
    df : int
        The number of contrasts.
    estimate : float or None
        None for several contrasts.
    confidence_interval : (float, float) or None
        None for several contrasts.
    """

    statistic: float
    log_pvalue: float
    df: int
    estimate: float | None = None
    confidence_interval: tuple[float, float] | None = None

    @property
    def pvalue(self) -> float:
        return math.exp(self.log_pvalue)


@validate_arguments
def selective_test(
    z: Any,
    cov: Any,
    contrast: Any,
    *,
    A: Any = None,
    b: Any = None,
    quadratic: Sequence[QuadraticConstraint] | None = None,
    rule: Callable[[Any], Any] | None = None,
    null: FiniteFloat = 0.0,
    confidence_level: Probability = 0.95,
    alternative: Alternative = "two-sided",
) -> SelectiveTestResult:
    """Test ``contrast @ mean(z) = null`` for a normal vector `z`, given the event that selected the hypothesis.

    Parameters
    ----------
    z : (p,) array
        Any normal statistics, such as X'y or the means of groups.
    cov : (p, p) array
        The covariance of `z`.
    contrast : (p,) or (k, p) array
        Several rows are tested together, by the truncated chi distribution.
    A, b : array, optional
        The event includes ``A @ z <= b``.
    quadratic : list of (Q, a, c), optional
        The event includes ``z @ Q @ z + a @ z <= c`` for each.
    rule : callable, optional
        The event includes that ``rule(z)`` returns the observed value. The function is evaluated every 0.05 standard
        errors near the observed `z`, so its value must not change and change back within that distance.
    null : float
        The value of the contrast under the null hypothesis.
    confidence_level : float
    alternative : {"two-sided", "less", "greater"}

    Returns
    -------
    SelectiveTestResult

    Examples
    --------
    The best of three arms, each measured with a standard error of one:

    >>> round(selective_test([3.0, 2.5, 0.1], np.eye(3), [1, 0, 0], rule=np.argmax).pvalue, 3)
    0.435
    """
    z = validate_array("z", z, (None,))
    cov = validate_array("cov", cov, (len(z), len(z)))
    contrasts = validate_array("contrast", contrast, (None, len(z)))
    constraints = Constraints.from_options(z, A, b, quadratic)
    observed = rule(z.copy()) if rule else ()
    estimates = contrasts @ z
    cross = cov @ contrasts.T
    covariance = contrasts @ cross
    if not np.allclose(cov, cov.T) or not _is_positive_definite(covariance):
        raise ParameterError("cov must be symmetric, and give the contrasts a positive definite covariance.")

    def find_region(weights: Array, window: Interval) -> Region:
        direction = cross @ weights
        region = constraints.find_region(z, direction, window)
        if rule is None or not region:
            return region
        hull = region[0][0], region[-1][1]
        return intersect_regions(
            region, search_region(lambda t: np.array_equal(rule(z + t * direction), observed), hull)
        )

    if len(contrasts) > 1:
        if alternative != "two-sided":
            raise ParameterError("A joint test of several contrasts has no sides.")
        norm, log_pvalue = compute_chi_test(estimates - null, covariance, find_region)
        return SelectiveTestResult(statistic=norm, log_pvalue=log_pvalue, df=len(contrasts))
    estimate = float(estimates[0])
    std_error = math.sqrt(covariance[0, 0])
    statistic = (estimate - null) / std_error
    pivot = EqualTailed(confidence_level, alternative)
    result = apply_pivot(lambda window: find_region(np.array([1 / std_error]), window), -statistic, pivot)
    return SelectiveTestResult(
        statistic=statistic,
        log_pvalue=result.log_p_value,
        df=1,
        estimate=estimate,
        confidence_interval=(estimate + std_error * result.lower, estimate + std_error * result.upper),
    )


def _is_positive_definite(covariance: Array) -> bool:
    if not len(covariance) or covariance.diagonal().min() <= 0:
        return False
    std = np.sqrt(covariance.diagonal())
    return np.linalg.eigvalsh(covariance / std / std[:, None])[0] > 1e-12
