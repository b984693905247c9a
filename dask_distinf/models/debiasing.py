"""Estimates of single coefficients of a `RegressionProblem` that are free of the lasso's bias.

A sparse fit b on the features S leaves residuals r. With z the residual of a nodewise lasso of feature j on the other
features, the published estimate is ``b_j + z'r / z'x_j``, for the lasso's b. With `refit`, b and z come from least
squares on the features that the lassos selected, and z is made orthogonal to the rest of S, which removes the bias
from every feature in S.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, vstack
from scipy.special import ndtr, stdtrit

from dask_distinf.models.linear_estimates import LinearEstimates, SubmodelFit, estimate_least_squares, fit_submodel
from dask_distinf.models.problem import RegressionProblem
from dask_distinf.numerics.gram import to_csr
from dask_distinf.numerics.nodewise import solve_nodewise
from dask_distinf.numerics.working_set import LassoSolution, solve_lasso
from dask_distinf.summaries.blocks import Array

# At this fraction of the universal penalty, the lasso still selects the features whose signal exceeds the noise.
_LIGHT_PENALTY_FRACTION = 0.7


def compute_universal_threshold(p: int) -> float:
    """Return the z-score that the largest of `p` null features rarely exceeds."""
    return math.sqrt(2 * math.log(max(p, 2)))


def solve_lassos(
    problem: RegressionProblem,
    target_indices: Sequence[int],
    alpha: float | None,
    penalty_fractions: Sequence[float] = (_LIGHT_PENALTY_FRACTION,),
) -> LassoSolution:
    """Return the targets' lassos at `alpha`, or else square-root lassos at fractions of the universal penalty."""
    if alpha is not None:
        return solve_lasso(problem.gram, problem.scores[list(target_indices)], alpha * math.sqrt(problem.row_count))
    rows = np.tile(target_indices, len(penalty_fractions))
    penalties = np.repeat(penalty_fractions, len(target_indices))[:, None] * _compute_universal_penalty(problem)
    return solve_lasso(problem.gram, problem.scores[rows], penalties, totals=problem.totals[rows])


def fit_sparse_models(
    problem: RegressionProblem, target_indices: Sequence[int] = (0,), *, alpha: float | None, refit: bool
) -> list[SubmodelFit]:
    """Return a sparse fit for each of `target_indices`: the lasso, or with `refit` least squares on its support.

    Without `alpha`, the refit is on the features that the universal penalty selects, and on those that a lighter
    penalty selects and that remain significant. The first set alone fails with few rows and a strong signal, and a
    refit on all of the second is biased by its null features.
    """
    is_self_tuned = refit and alpha is None
    fractions = (_LIGHT_PENALTY_FRACTION, 1.0) if is_self_tuned else (_LIGHT_PENALTY_FRACTION,)
    lasso_coef = solve_lassos(problem, target_indices, alpha, fractions).coef
    fits = []
    for row, target_index in enumerate(target_indices):
        support = np.flatnonzero(lasso_coef[row])
        if is_self_tuned:
            light_fit = fit_submodel(problem, support, target_index=target_index)
            significant = eliminate_backward(light_fit, compute_universal_threshold(problem.feature_count))
            support = np.union1d(significant, np.flatnonzero(lasso_coef[len(target_indices) + row]))
        coef = None if refit else lasso_coef[row, support]
        fits.append(fit_submodel(problem, support, target_index=target_index, coef=coef))
    return fits


def eliminate_backward(fit: SubmodelFit, threshold: float) -> Array:
    """Drop the least significant feature until all are as significant as the z-score `threshold`; return the rest."""
    support, coef, inverse, rss, df = fit
    while len(support):
        rss_increases = coef**2 / inverse.diagonal()
        j = rss_increases.argmin()
        if rss_increases[j] > stdtrit(df, ndtr(-threshold)) ** 2 * rss / df:
            break
        is_retained = np.arange(len(support)) != j
        pivot = inverse[j] / inverse[j, j]
        coef = (coef - coef[j] * pivot)[is_retained]
        inverse = (inverse - np.outer(inverse[j], pivot))[is_retained][:, is_retained]
        support = support[is_retained]
        rss += rss_increases[j]
        df += 1
    return support


def extend_forward(problem: RegressionProblem, support: Array, threshold: float) -> SubmodelFit:
    """Return least squares on `support`, extended while another feature's residual z-score exceeds `threshold`."""
    while True:
        fit = fit_submodel(problem, support)
        residual_scores = np.abs(problem.score - problem.gram.multiply(fit.expand_coef(problem.feature_count)))
        residual_scores[support] = 0
        if residual_scores.max() <= threshold * math.sqrt(max(fit.variance, problem.min_sigma**2)):
            return fit
        support = np.append(support, residual_scores.argmax())


def uses_least_squares(problem: RegressionProblem, refit: bool) -> bool:
    """Return whether debiasing uses the exact inverse, which gives least squares whatever the lasso was."""
    return refit and problem.is_tall


def estimate_debiased(
    problem: RegressionProblem, nodes: Array, target_indices: Sequence[int] = (0,), *, alpha: float | None, refit: bool
) -> list[LinearEstimates]:
    """Return the debiased coefficients of the features `nodes`, in their units, for each of `target_indices`."""
    if uses_least_squares(problem, refit):
        all_features = np.arange(problem.feature_count)
        fits = [fit_submodel(problem, all_features, target_index=index) for index in target_indices]
        return [estimate_least_squares(problem, fit, nodes) for fit in fits]
    fits = fit_sparse_models(problem, target_indices, alpha=alpha, refit=refit)
    return debias_fits(problem, nodes, dict(zip(target_indices, fits, strict=True)), refit=refit)


class _Batch(NamedTuple):
    """For some nodes, on the unit-norm scale. An estimate's noise is `gain` times z'y less `projections` of Z."""

    estimate: Array
    unit_variance: Array
    gain: Array
    projections: Array


def debias_fits(
    problem: RegressionProblem, nodes: Array, fits: dict[int, SubmodelFit], *, refit: bool
) -> list[LinearEstimates]:
    """Return the debiased coefficients of the features `nodes` for each of `fits`, which are by target index."""
    penalty = (1 if refit else _LIGHT_PENALTY_FRACTION) * _compute_universal_penalty(problem)
    inverse_rows = []
    batches: dict[int, list[_Batch]] = {target_index: [] for target_index in fits}
    for batch_nodes, rows, products in solve_nodewise(problem.gram, nodes, penalty, refit):
        inverse_rows.append(to_csr(rows))
        squares = np.vecdot(rows, products)
        for target_index, fit in fits.items():
            support_products = products[:, fit.support]
            step = rows @ problem.scores[target_index] - support_products @ fit.coef
            if refit:
                projections = _project_on_support(fit, batch_nodes, support_products)
                block = problem.gram.get_block(np.concatenate([batch_nodes, fit.support]))
                gain = 1 / np.maximum(1 - np.vecdot(projections, block[: len(rows), len(rows) :]), 1e-6)
            else:  # The degrees-of-freedom adjustment of Bellec and Zhang.
                projections = np.zeros_like(support_products)
                gain = np.full(len(rows), problem.df / fit.df)
            batches[target_index].append(
                _Batch(
                    estimate=fit.expand_coef(problem.feature_count)[batch_nodes] + gain * step,
                    unit_variance=gain**2 * np.maximum(squares - np.vecdot(projections, support_products), 1e-6),
                    gain=gain,
                    projections=projections,
                )
            )
    sparse_inverse = vstack(inverse_rows, format="csr")
    norms = problem.norms[nodes]
    results = []
    for target_index, fit in fits.items():
        merged = _Batch(*map(np.concatenate, zip(*batches[target_index], strict=True)))
        scale = (merged.gain / norms)[:, None]
        results.append(
            LinearEstimates(
                fit=fit,
                estimate=merged.estimate / norms,
                unit_variance=merged.unit_variance / norms**2,
                sparse=csr_array(sparse_inverse * scale),
                dense=-scale * merged.projections,
            )
        )
    return results


def _compute_universal_penalty(problem: RegressionProblem) -> float:
    return compute_universal_threshold(problem.feature_count) / math.sqrt(problem.df)


def _project_on_support(fit: SubmodelFit, nodes: Array, support_products: Array) -> Array:
    """Return the slopes of each node's z on the other features of `fit`, given its products with all of them."""
    slopes = support_products @ fit.inverse
    rows, positions = np.nonzero(nodes[:, None] == fit.support)
    slopes[rows] -= fit.inverse[positions] * (slopes[rows, positions] / fit.inverse[positions, positions])[:, None]
    return slopes
