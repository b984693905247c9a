"""The lasso from cross-products alone: ``gram = X'X``, ``score = X'y`` and ``total = y'y``."""

import math

import numpy as np
from numba import njit
from numpy.typing import ArrayLike, NDArray

from dask_distinf.errors import DataError
from dask_distinf.numerics.psd import solve_psd

Floats = NDArray[np.float64]

_SWEEPS_PER_ITERATION = 12
_MAX_ITERATIONS = 500
_TOLERANCE = 1e-12


@njit(cache=True, nogil=True)
def run_coordinate_descent(
    gram: Floats, gradient: Floats, penalty: Floats, positive: bool, coef: Floats, max_sweeps: int, tolerance: float
) -> bool:
    """Update `coef` and ``gradient = score - gram @ coef`` in place, for at most `max_sweeps` sweeps.

    Return whether the last sweep changed the fitted values by at most `tolerance` in each coordinate.
    """
    for _ in range(max_sweeps):
        has_converged = True
        for j in range(len(coef)):
            if gram[j, j] <= 0.0:
                continue
            partial_score = gradient[j] + gram[j, j] * coef[j]
            updated = 0.0
            if partial_score > penalty[j]:
                updated = (partial_score - penalty[j]) / gram[j, j]
            elif partial_score < -penalty[j] and (penalty[j] == 0.0 or not positive):
                updated = (partial_score + penalty[j]) / gram[j, j]
            step = updated - coef[j]
            if step != 0.0:
                coef[j] = updated
                for i in range(len(coef)):
                    gradient[i] -= step * gram[j, i]
                if step * step * gram[j, j] > tolerance * tolerance:
                    has_converged = False
        if has_converged:
            return True
    return False


def solve_gram_lasso(
    gram: Floats, score: Floats, penalty: ArrayLike, *, start: Floats | None = None, positive: bool = False
) -> Floats:
    """Minimize ``b'Gb / 2 - score'b + sum(penalty * abs(b))``, exactly up to rounding.

    Coordinate descent finds the support, and a linear solve on the support gives the coefficients.

    Parameters
    ----------
    gram : (p, p) array
        Positive semi-definite. Add a ridge to its diagonal for the elastic net.
    score : (p,) array
    penalty : float or (p,) array
        Zero leaves a coefficient unpenalized, and infinity fixes it at zero.
    start : (p,) array, optional
        A warm start.
    positive : bool
        Whether the penalized coefficients must be non-negative.

    Returns
    -------
    (p,) array

    Examples
    --------
    >>> solve_gram_lasso(np.eye(3), np.array([3.0, -0.5, -2.0]), 1.0)
    array([ 2.,  0., -1.])
    """
    gram = np.ascontiguousarray(gram.T if gram.flags.f_contiguous else gram)
    penalty = np.full(len(score), penalty, dtype=np.float64)
    coef = np.zeros(len(score)) if start is None else np.array(start, dtype=np.float64)
    norms = np.sqrt(np.maximum(gram.diagonal(), np.finfo(float).tiny))
    max_score = np.abs(score / norms).max(initial=0.0)
    for iteration in range(_MAX_ITERATIONS):
        support = coef.nonzero()[0]
        gradient = score - coef[support] @ gram[support]
        tolerance = _TOLERANCE * max(max_score, np.abs(coef * norms).max(initial=0.0))
        candidate = coef.copy()
        if iteration and run_coordinate_descent(gram, gradient, penalty, positive, coef, 1, tolerance):
            return candidate
        run_coordinate_descent(gram, gradient, penalty, positive, coef, _SWEEPS_PER_ITERATION, tolerance)
        _minimize_on_support(gram, score, penalty, coef)
    raise DataError("The lasso did not converge: its objective may have no minimum. Use a larger penalty.")


def _minimize_on_support(gram: Floats, score: Floats, penalty: Floats, coef: Floats) -> None:
    """Move `coef` in place to the minimum on its support, dropping each coefficient that reaches zero."""
    while len(support := coef.nonzero()[0]):
        current = coef[support]
        block = gram[support[:, None], support]
        step = solve_psd(block, score[support] - penalty[support] * np.sign(current) - block @ current)
        crossing = ((current * (current + step) <= 0) & (penalty[support] > 0)).nonzero()[0]
        if not len(crossing):
            coef[support] += step
            return
        step_fractions = -current[crossing] / step[crossing]
        coef[support] += step_fractions.min() * step
        coef[support[crossing[step_fractions.argmin()]]] = 0.0


def solve_sqrt_lasso(
    gram: Floats, score: Floats, total: float, penalty: ArrayLike, *, positive: bool = False
) -> tuple[Floats, float]:
    """Minimize ``norm(y - Xb) + sum(penalty * abs(b))``.

    This is the lasso whose penalty is `penalty` times its residual norm. For a fixed support that equation has a
    closed form, so a few lasso fits solve it. A residual norm below ``1e-6 * norm(y)`` counts as an exact fit.

    Parameters
    ----------
    gram, score, penalty, positive
        As in `solve_gram_lasso`.
    total : float
        y'y.

    Returns
    -------
    coef : (p,) array
    residual_norm : float
    """
    penalty = np.full(len(score), penalty, dtype=np.float64)
    coef = np.zeros(len(score))
    norm = math.sqrt(total)
    min_norm = 1e-6 * norm
    lower = 0.0
    upper = norm
    while norm > min_norm:
        coef = solve_gram_lasso(gram, score, penalty * norm, start=coef, positive=positive)
        support = coef.nonzero()[0]
        right_sides = np.column_stack([score[support], penalty[support] * np.sign(coef[support])])
        explained, shrinkage = np.vecdot(right_sides.T, solve_psd(gram[support[:, None], support], right_sides).T)
        rss = max(float(total - explained), 0.0)
        residual_norm = math.sqrt(rss + shrinkage * norm**2)
        if abs(residual_norm - norm) <= _TOLERANCE * norm or upper - lower <= _TOLERANCE * upper:
            break
        if residual_norm < norm:
            upper = norm
        else:
            lower = norm
        norm = math.sqrt(rss / (1 - shrinkage)) if shrinkage < 1 else 0.0
        if not max(lower, upper / 100) < norm < upper:
            norm = (lower + upper) / 2
    return coef, norm


def solve_scaled_lasso(gram: Floats, score: Floats, total: float, df: float) -> tuple[Floats, float]:
    """Estimate sparse coefficients and the noise level jointly, in any units and also for p > n.

    The scaled lasso of Sun and Zhang selects the support, with a penalty of ``sigma * sqrt(2 log p)`` on unit-norm
    columns. Its `sigma` counts the shrinkage as noise, so the one returned is from least squares on that support.

    Parameters
    ----------
    gram, score, total
        As in `solve_sqrt_lasso`.
    df : float
        The number of rows, less one if the columns were centered.

    Returns
    -------
    coef : (p,) array
    sigma : float
    """
    penalty = math.sqrt(2 * math.log(max(len(score), 2)) / df)
    coef, _ = solve_sqrt_lasso(gram, score, total, penalty * np.sqrt(gram.diagonal()))
    support = coef.nonzero()[0]
    explained = float(score[support] @ solve_psd(gram[support[:, None], support], score[support]))
    return coef, math.sqrt(max(total - explained, 0.0) / max(df - len(support), 1))
