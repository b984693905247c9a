"""The exact lasso from a few small blocks of the Gram matrix, and a full gradient after each.

Each iteration adds the columns that are closest to violating the optimality conditions to a working set, solves on
that set, and requests the gradient of all columns. If no other column violates the conditions, the solution is global.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dask_distinf.numerics.gram import Array, Gram
from dask_distinf.numerics.lasso import solve_gram_lasso, solve_sqrt_lasso

_TOLERANCE = 1e-9


class LassoSolution(NamedTuple):
    """Lasso fits, one in each row, with their certificate: `gradient` is ``score - coef @ G`` in all columns."""

    coef: Array
    gradient: Array
    penalty: Array

    @property
    def violation(self) -> float:
        """The largest violation of the optimality conditions, as a fraction of the penalty. Zero proves optimality."""
        ratios = self.gradient / self.penalty
        return float(np.where(self.coef == 0, np.abs(ratios) - 1, np.abs(ratios - np.sign(self.coef))).max(initial=0))


def solve_lasso(
    gram: Gram,
    scores: Array,
    penalty: ArrayLike,
    *,
    totals: ArrayLike | None = None,
    ridge: ArrayLike = 0.0,
    positive: bool = False,
    start: Array | None = None,
) -> LassoSolution:
    """Minimize ``b'(G + diag(ridge))b / 2 - score'b + sum(penalty * abs(b))`` for each row of `scores`.

    All the problems share one working set, and therefore their requests to `gram`.

    Parameters
    ----------
    gram : Gram
    scores : (k, p) array
    penalty : float or array
        It is broadcast to the shape of `scores`.
    totals : float or (k,) array, optional
        y'y for each score. If given, the square-root lasso is solved: `penalty` is multiplied by the residual norm.
    ridge : float or (p,) array
    positive : bool
        Whether the penalized coefficients must be non-negative.
    start : array of int, optional
        The initial working set.

    Returns
    -------
    LassoSolution
    """
    base_penalties = np.broadcast_to(penalty, scores.shape)
    ridges = np.broadcast_to(ridge, scores.shape[1])
    squares = None if totals is None else np.broadcast_to(totals, len(scores))
    residual_norms = np.ones(len(scores)) if squares is None else np.sqrt(squares)
    coef = np.zeros(scores.shape)
    gradient = scores
    working_set = np.zeros(0, dtype=np.intp) if start is None else start
    while True:
        if len(working_set):
            block = gram.get_block(working_set) + np.diag(ridges[working_set])
            for i in range(len(scores)):
                subproblem = block, scores[i, working_set]
                if squares is None:
                    coef[i, working_set] = solve_gram_lasso(
                        *subproblem, base_penalties[i, working_set], start=coef[i, working_set], positive=positive
                    )
                else:
                    coef[i, working_set], residual_norms[i] = solve_sqrt_lasso(
                        *subproblem, squares[i], base_penalties[i, working_set], positive=positive
                    )
            gradient = scores - gram.multiply(coef) - ridges * coef
        if squares is not None:  # Near an exact fit, the returned norm is below the one that set the penalty.
            for i in np.flatnonzero(coef.any(axis=1)).tolist():
                j = np.abs(coef[i] * (base_penalties[i] > 0)).argmax()
                residual_norms[i] = max(residual_norms[i], abs(gradient[i, j]) / base_penalties[i, j])
        penalties = base_penalties * residual_norms[:, None]
        magnitudes = np.where(positive & (base_penalties > 0), gradient, np.abs(gradient))
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = np.nan_to_num(magnitudes / penalties, nan=0.0)
        ratios[:, working_set] = -np.inf
        entering = [_select_entering(ratios[i], coef[i], is_first=not len(working_set)) for i in range(len(scores))]
        new_indices = np.unique(np.concatenate(entering))
        if not len(new_indices):
            return LassoSolution(coef=coef, gradient=gradient, penalty=penalties)
        working_set = np.concatenate([working_set, new_indices])


def _select_entering(ratios: Array, coef: Array, is_first: bool) -> Array:
    """Return the columns to add, given the `ratios` of their gradients to their penalties.

    Columns that nearly violate the conditions are included: a block of 3 sqrt(p) costs as much as a few gradients.
    """
    violation_count = int((ratios > 1 + _TOLERANCE).sum())
    if not violation_count:
        return np.zeros(0, dtype=np.intp)
    active_count = int(np.count_nonzero(coef))
    sqrt_p = math.sqrt(len(ratios))
    count = 3 * sqrt_p
    if not is_first:
        count = min(max(4 * violation_count, sqrt_p, active_count / 2), 3 * max(sqrt_p, active_count))
    candidates = np.argsort(-ratios, kind="stable")[: int(count) + 16]
    return candidates[ratios[candidates] > -np.inf]
