"""The covariance test of Lockhart, Taylor, Tibshirani and Tibshirani, along the least-angle path."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.special import log_ndtr

from dask_distinf.base.validation import Count, Positive, Probability
from dask_distinf.errors import format_names
from dask_distinf.models.linear_estimates import LinearEstimates
from dask_distinf.reporting.section import Section
from dask_distinf.selective.alternatives.base import Alternative
from dask_distinf.selective.alternatives.full_model import FullModel, Selection
from dask_distinf.selective.rules.forward import Lars
from dask_distinf.storage.saved import saved_keys
from dask_distinf.summaries.blocks import Array


def run_covariance_test(full_model: FullModel, steps: int, significance: float) -> Selection:
    """Test each of the first `steps` steps of the least-angle path, and select those before the first failure."""
    variance = full_model.variance
    problem = full_model.problem
    entered, signs = np.array(Lars(steps + 1).select(problem).path, dtype=int).reshape(-1, 2).T
    loadings = np.zeros((len(entered), problem.feature_count))  # Each knot is linear in the score.
    for step in range(1, len(entered) + 1):
        last_row = problem.invert_block(entered[:step])[-1]
        loadings[step - 1, entered[:step]] = last_row / (last_row @ signs[:step])
    all_knots = np.append(loadings @ problem.score, 0)
    knots = all_knots[:-1][:steps]
    next_knots = all_knots[1:][:steps]
    if full_model.noise == "constant":
        knot_variances = variance * np.vecdot(problem.gram.multiply(loadings[:steps]), loadings[:steps])
        statistics = (knots * (knots - next_knots) / knot_variances).clip(0)
        df = np.full(len(knots), full_model.df)
    else:
        covariance = full_model.compute_covariance(_make_knot_estimates(full_model, loadings[:steps]))
        stds = np.sqrt(covariance.variances)
        statistics = (log_ndtr(-next_knots / stds) - log_ndtr(-knots / stds)).clip(0)
        df = covariance.df
    log_p_values = -statistics if full_model.sigma else -df / 2 * np.log1p(2 * statistics / df)
    p_values = np.exp(log_p_values)
    return Selection(
        selected=np.sort(entered[: np.cumprod(p_values <= significance).sum()]),
        reported=entered[:steps],
        table={"statistic": statistics, "p_value": p_values, "log_p_value": log_p_values, "knot": knots},
    )


def _make_knot_estimates(full_model: FullModel, loadings: Array) -> LinearEstimates:
    """Return the estimates ``loadings @ Z``, in terms of the score of the full model's basis."""
    problem = full_model.problem
    fit = full_model.fit
    products = problem.gram.multiply(loadings)
    return LinearEstimates(
        fit=fit,
        estimate=loadings @ problem.score,
        unit_variance=np.vecdot(products, loadings),
        sparse=csr_array(loadings.shape),
        dense=products[:, fit.support] @ fit.inverse,
    )


@saved_keys("steps", "sigma", "significance")
@dataclass(kw_only=True, eq=False, repr=False)
class CovarianceTest(Alternative):
    """Tests, as each feature enters the least-angle path, that the earlier features contain all the signal.

    With knots ``L`` of the path, and ``s`` the standard deviation of ``L_k``, the published statistic of step k is
    ``L_k (L_k - L_k+1) / s^2``. Its null limit for many features is Exp(1), or F(2, df) if ``s`` is estimated. With
    robust noise, ``s`` is a sandwich estimate, and the statistic is the exact form that this approximates:
    ``-log(P(Z > L_k / s) / P(Z > L_k+1 / s))`` for a standard normal Z. `summary` has a row for each step, in order.

    Parameters
    ----------
    steps : int
        The number of steps to test.
    sigma : float, optional
        The noise's standard deviation, if it is known and constant.
    significance : float
        `selected_` contains the steps before the first whose p-value is above this.
    """

    steps: Count = 10
    sigma: Positive | None = None
    significance: Probability = 0.05

    def _select(self, full_model: FullModel) -> Selection:
        return run_covariance_test(full_model, self.steps, self.significance)

    def describe(self) -> Section:
        """Return the fit as the report shows it."""
        finding = f"No step shows a signal in {self.target_} at the {self.significance:g} level."
        if self.selected_:
            finding = (
                f"The first {len(self.selected_)} step(s) each add signal for {self.target_}: "
                f"{format_names(self.features_[: len(self.selected_)])}."
            )
        return self._make_section(
            title=f"Covariance test for {self.target_}",
            findings=[
                finding,
                "A p-value tests that the features above it contain all the signal, not one coefficient.",
            ],
            assumptions=[self._describe_noise(), "After the first null step, the p-values are conservative."],
            table=self.summary(),
        )
