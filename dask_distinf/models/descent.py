"""The client's side of Newton's method: from each round's totals to the next point to evaluate."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dask_distinf.numerics.lasso import solve_gram_lasso
from dask_distinf.numerics.psd import solve_psd
from dask_distinf.summaries.blocks import Array

_SUFFICIENT_DECREASE = 1e-4  # Armijo's constant.


class Expansion(NamedTuple):
    """A convex loss near a point: ``loss - score @ step + step @ hessian @ step / 2``. It is additive over rows."""

    loss: float
    score: Array
    hessian: Array


# Maps a point and the expansion there to the minimum of that quadratic plus the penalty.
Step = Callable[[Array, Expansion], Array]


def invert_hessian(hessian: Array) -> Array:
    """Return the inverse of a positive definite matrix, whatever the units of its columns."""
    return solve_psd(hessian, np.eye(len(hessian)))


class Descent:
    """Minimizes ``loss + sum(l1 * abs(coef)) + sum(l2 * coef**2) / 2`` by Newton steps with backtracking.

    Evaluate the loss at `point`, pass the `Expansion` to `update`, and repeat. `base` is the best point evaluated, and
    `expansion` is taken there.

    Parameters
    ----------
    start : array
    l1, l2 : array or float
    step : callable, optional
        Replaces the solver of the penalized quadratic.
    measure_step : callable, optional
        Maps a change of the coefficients to its length, in units of the initial trust radius. The radius doubles when
        it limits a step, and is reset when a step is rejected.
    """

    def __init__(
        self,
        start: Array,
        l1: Array | float = 0.0,
        l2: Array | float = 0.0,
        step: Step | None = None,
        measure_step: Callable[[Array], float] | None = None,
    ) -> None:
        self.point = start
        self.base = start
        self.l1 = np.broadcast_to(l1, len(start))
        self.l2 = np.broadcast_to(l2, len(start))
        self._step = step or self._minimize_quadratic
        self._measure_step = measure_step
        self._trust_radius = 1.0
        self._objective = np.inf
        self._predicted_decrease = 0.0

    def update(self, expansion: Expansion, old_loss: float | None = None) -> bool:
        """Move `point`, and return whether the point just evaluated was accepted as the new `base`.

        If the loss function has changed since the last `base`, `old_loss` is the earlier function's value at `point`.
        """
        objective = expansion.loss + self._compute_penalty(self.point)
        increase = objective - self._objective + (0 if old_loss is None else old_loss - expansion.loss)
        if not increase <= 1e-12 * abs(self._objective) - _SUFFICIENT_DECREASE * self._predicted_decrease:
            self._backtrack(expansion, increase)
            return False
        self.base = self.point
        self.expansion = expansion
        self._objective = objective
        self.point = self._step(self.base, expansion)
        if self._measure_step and (length := self._measure_step(self.point - self.base)) > self._trust_radius:
            self.point = self.base + self._trust_radius / length * (self.point - self.base)
            self._trust_radius *= 2
        penalty_decrease = self._compute_penalty(self.base) - self._compute_penalty(self.point)
        self._predicted_decrease = max(expansion.score @ (self.point - self.base) + penalty_decrease, 0.0)
        return True

    def _backtrack(self, expansion: Expansion, increase: float) -> None:
        """Shorten the step to the minimum of a parabola, or to where the tangents at its two ends meet."""
        decrease = self._predicted_decrease
        slope = max(expansion.score @ (self.base - self.point), 0.0) + 1e-300
        parabola_fraction = decrease / (2 * (increase + decrease))
        tangent_fraction = max(slope - increase, slope / 1e3) / (slope + decrease)
        fraction = np.clip(np.nan_to_num(min(max(parabola_fraction, 0.1), tangent_fraction)), 0.01, 0.5)
        self.point = self.base + fraction * (self.point - self.base)
        self._predicted_decrease *= fraction
        self._trust_radius = 1.0

    def _compute_penalty(self, coef: Array) -> float:
        is_active = coef != 0
        return float(self.l1[is_active] @ np.abs(coef[is_active]) + (self.l2 * coef) @ coef / 2)

    def _minimize_quadratic(self, coef: Array, expansion: Expansion) -> Array:
        hessian = expansion.hessian + np.diag(self.l2)
        if not self.l1.any():
            return coef + solve_psd(hessian, expansion.score - self.l2 * coef)
        return solve_gram_lasso(hessian, expansion.score + expansion.hessian @ coef, self.l1, start=coef)
