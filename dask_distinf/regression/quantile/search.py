"""The client's side of the Newton rounds: the steps, and the choice of each quantile's bandwidth."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from dask_distinf.engine.dataset import Dataset
from dask_distinf.engine.reduction import Reduction
from dask_distinf.errors import DataError
from dask_distinf.models.descent import Descent, invert_hessian
from dask_distinf.models.newton import compute_moment_start, describe_changed_terms
from dask_distinf.models.specification import Model
from dask_distinf.numerics.psd import solve_psd
from dask_distinf.regression.quantile.smoothing import (
    RESIDUAL_EDGES,
    Bandwidth,
    Query,
    RoundTotals,
    Smoother,
    sum_smoothed_losses,
)
from dask_distinf.regression.quantile.weighting import Weighting
from dask_distinf.summaries.blocks import Array

MAX_ROUNDS = 200
_BANDWIDTH_FACTOR = 0.6  # The bandwidths' scale, in units of tail / density.
_TOLERANCE = 0.03  # In standard errors.
_MIN_LOG_SCALE_STD = 0.25  # If the rows' log scales vary less, all rows share one scale.
_LOG_SCALE_TOLERANCE = 0.2
_MAX_SCALE_UPDATES = 8  # The scale of a group whose rows are all tied would decrease forever.


class Solution(NamedTuple):
    """The fit of one quantile. Arrays have an entry for each coefficient, with the intercept at x = 0.

    Attributes
    ----------
    coef : array
    smoothing_bias : array
        The derivative of the coefficients in the logarithm of the bandwidth.
    contrasts : array
        The inverse Hessian: row x has the influence ``x @ contrasts`` on the coefficients, for each unit of its score.
    query : Query
        The last point evaluated.
    """

    coef: Array
    smoothing_bias: Array
    contrasts: Array
    query: Query


class _Search:
    """The state of one quantile. It starts at the answer for Gaussian residuals of the least-squares fit `start`."""

    def __init__(self, quantile: float, start: Array, residual_std: float, weighting: Weighting, model: Model) -> None:
        predictor = model.likelihood.predictor
        self.quantile = quantile
        self.solution: Solution | None = None
        self._predictor = predictor
        self._weighting = weighting
        self._tail = min(quantile, 1 - quantile)
        self._gram = weighting.gram
        means = model.moments.take(predictor.terms).mean - predictor.center
        self._feature_means = np.append(np.ones(int(predictor.intercept)), means)
        self._intercept_vector = np.eye(1, len(start))[0] * predictor.intercept
        self._descent = Descent(start + self._intercept_vector * residual_std * ndtri(quantile))
        sparsity = residual_std * np.sqrt(2 * np.pi) * np.exp(ndtri(quantile) ** 2 / 2)
        self._bandwidth = Bandwidth(_BANDWIDTH_FACTOR * self._tail * sparsity)
        self._previous_bandwidth = self._bandwidth
        self._is_bandwidth_final = False
        self._typical_residual = residual_std / 2
        self._scale_update_count = 0
        self._damping = 0.0

    @property
    def query(self) -> Query:
        is_scale_model_final = self._scale_update_count >= _MAX_SCALE_UPDATES
        return Query(
            quantile=self.quantile,
            coef=self._descent.point,
            bandwidth=self._bandwidth,
            previous_bandwidth=self._previous_bandwidth,
            damping=self._damping,
            is_bandwidth_final=self._is_bandwidth_final,
            typical_residual=0.0 if is_scale_model_final else self._typical_residual,
        )

    def update(self, totals: RoundTotals) -> None:
        """Take the answer to `query`, and set the next query or `solution`."""
        if not self._descent.update(totals.expansion, totals.previous_loss):
            self._damping = min(4 * self._damping + 0.01, 1.0)
            return
        self._previous_bandwidth = self._bandwidth
        row_count = self._weighting.row_count
        base = self._descent.base
        score = totals.expansion.score
        # The score statistic, which is the distance from the minimum in standard errors.
        statistic = max(score @ self._weighting.inverse_score_gram @ score, 0)
        distance = np.sqrt(statistic / (self.quantile * (1 - self.quantile)))
        self._damping = min(max(distance / np.sqrt(row_count * self._tail), self._damping / 3), 1.0) / 2
        rounding_error = 1e-14 * self._compute_rms(base)
        if not self._is_bandwidth_final:
            self._update_bandwidth(totals, distance, rounding_error)
        elif distance < _TOLERANCE or self._compute_rms(self._descent.point - base) < rounding_error:
            self.solution = self._build_solution(totals)

    def describe_changed_terms(self) -> str:
        """Return the names of the terms that the last step changed most."""
        return describe_changed_terms(self._predictor, self._gram, self._descent.point - self._descent.base)

    def _compute_rms(self, coef: Array) -> float:
        """Return the root mean square of ``X @ coef``."""
        return np.sqrt(max(coef @ self._gram @ coef, 0) / self._weighting.row_count)

    def _update_bandwidth(self, totals: RoundTotals, distance: float, rounding_error: float) -> None:
        assert totals.histogram is not None
        row_count = self._weighting.row_count
        previous = self._bandwidth
        shift, sparsity = self._estimate_quantile_and_sparsity(totals.histogram)
        typical_residual = (totals.root_sum / row_count) ** 4
        # Where many rows are tied, the sparsity is zero.
        scale = max(_BANDWIDTH_FACTOR * self._tail * max(sparsity, typical_residual / 2), 1e3 * rounding_error, 1e-100)
        has_missed_quantile = scale < previous.scale / 4 or (abs(shift) > 2 * scale and distance > 3)
        if not self._predictor.intercept:
            scale = max(scale, abs(shift) / 10)
        elif has_missed_quantile and previous.log_scale_coef is None:
            self._descent = Descent(self._descent.base + self._intercept_vector * shift)
        is_near = distance < max(3 * np.sqrt(len(self._gram)), np.sqrt(row_count * self._tail) / 10)
        log_scale_coef = previous.log_scale_coef
        is_scale_model_stable = True
        if totals.log_residual_products is not None and (is_near or not has_missed_quantile):
            log_scale_coef, is_scale_model_stable = self._fit_scale_model(totals.log_residual_products)
        self._is_bandwidth_final = is_near and is_scale_model_stable and 0.7 < scale / previous.scale < 1.4
        self._bandwidth = Bandwidth(scale, log_scale_coef)
        self._typical_residual = max(typical_residual, 1e3 * rounding_error, 1e-100)

    def _estimate_quantile_and_sparsity(self, histogram: Array) -> tuple[float, float]:
        """Return the residuals' quantile, and the slope of their quantile function around it."""
        row_count = self._weighting.row_count
        half_width = max(self._tail / 2, 3 * len(self._gram) / row_count)
        # The range excludes the most extreme rows, which in a heavy tail would determine the slope.
        lower = max(self.quantile - half_width, self.quantile / 4)
        upper = min(self.quantile + half_width, 1 - (1 - self.quantile) / 4)
        fractions = np.cumulative_sum(histogram, include_initial=True) / row_count
        values = self._bandwidth.scale * np.interp([lower, self.quantile, upper], fractions, RESIDUAL_EDGES)
        return values[1], (values[2] - values[0]) / (upper - lower)

    def _fit_scale_model(self, log_residual_products: Array) -> tuple[Array | None, bool]:
        """Regress the centered log|r| on X. Return the coefficients if they matter, and whether they are stable."""
        centered_products = log_residual_products[:-1] - log_residual_products[-1] * self._feature_means
        coef = self._weighting.inverse_gram @ centered_products
        previous_coef = self._bandwidth.log_scale_coef
        noise_variance = len(coef) / self._weighting.row_count  # The variance of log|r| is about 1.
        if previous_coef is None and self._compute_rms(coef) ** 2 < _MIN_LOG_SCALE_STD**2 + 2 * noise_variance:
            return None, True
        self._scale_update_count += 1
        change = self._compute_rms(coef if previous_coef is None else coef - previous_coef)
        return coef, change**2 < _LOG_SCALE_TOLERANCE**2 + noise_variance

    def _build_solution(self, totals: RoundTotals) -> Solution:
        assert totals.density_hessian is not None
        assert totals.score_drift is not None
        to_original = self._predictor.get_uncentering_matrix()
        contrasts = invert_hessian(totals.density_hessian) @ to_original.T
        unit_variances = np.einsum("jk,jk->k", self._weighting.score_gram @ contrasts, contrasts)
        variances = self.quantile * (1 - self.quantile) * unit_variances
        bias = to_original @ solve_psd(totals.expansion.hessian, totals.score_drift)
        # Rows that lie on the fit make the density far higher at the narrow bandwidth, or displace the fit.
        is_peaked = np.vdot(totals.expansion.hessian - 2.5 * totals.density_hessian, self._weighting.inverse_gram) > 0
        coef = to_original @ self._descent.point
        if is_peaked or (bias**2 > 9 * variances).any():
            coef -= bias  # With such ties the fit is linear in the bandwidth, so this extrapolates it to zero.
        query = Query(self.quantile, self._descent.base, self._bandwidth, previous_bandwidth=self._bandwidth)
        return Solution(coef=coef, smoothing_bias=bias, contrasts=contrasts, query=query)


def minimize_check_losses(
    dataset: Dataset, model: Model, weighting: Weighting, quantiles: Array
) -> tuple[Smoother, list[Solution]]:
    """Fit each of `quantiles`. They share the rounds, and each leaves them when it has converged."""
    predictor = model.likelihood.predictor
    moments = model.moments
    smoother = Smoother(
        predictor,
        weighting.leverage_matrix,
        min_leverage=1 / model.observation_count,
        weight_scale=weighting.weight_scale,
    )
    start = compute_moment_start(model.likelihood, moments)
    scatter = moments.take([*predictor.terms, predictor.target]).scatter
    residual_map = np.append(-start[predictor.intercept :], 1)
    residual_std = np.sqrt(max(residual_map @ scatter @ residual_map, 1e-14 * scatter[-1, -1]) / moments.n)
    searches = [_Search(quantile, start, residual_std, weighting, model) for quantile in quantiles.tolist()]
    active = searches
    for _ in range(MAX_ROUNDS):
        broadcast = (smoother, [search.query for search in active])
        reduction = Reduction(predictor.columns, sum_smoothed_losses, broadcast=broadcast, is_row_additive=True)
        for search, totals in zip(active, dataset.run(reduction), strict=True):
            search.update(totals)
        active = [search for search in active if search.solution is None]
        if not active:
            return smoother, [search.solution for search in searches if search.solution is not None]
    raise DataError(
        f"The fit of quantile={active[0].quantile:g} did not converge in {MAX_ROUNDS} rounds: the coefficient of "
        f"{active[0].describe_changed_terms()} is still changing. Too few rows may lie beyond that quantile: use a "
        "less extreme one, or pool that column's rare values."
    )
