"""`FullModel`: the regression on all features, which every alternative starts from."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from dask_distinf.engine.dataset import Dataset
from dask_distinf.errors import DataError
from dask_distinf.models.covariance import Covariance, Noise
from dask_distinf.models.level_coding import LevelCoding
from dask_distinf.models.linear_estimates import (
    LinearEstimates,
    SubmodelFit,
    compute_estimate_covariance,
    estimate_least_squares,
    fit_submodel,
)
from dask_distinf.models.problem import RegressionProblem
from dask_distinf.summaries.blocks import Array


class Selection(NamedTuple):
    """The result of an alternative: the indices of the `selected` terms, and a `table` over the terms `reported`."""

    selected: Array
    reported: Array
    table: dict[str, Array]


@dataclass(frozen=True, kw_only=True)
class FullModel:
    """The regression on all features.

    Attributes
    ----------
    dataset : Dataset
        It has rows unless `noise` is "constant".
    coding : LevelCoding
    problem : RegressionProblem
        On the terms of `coding.design`. Its Gram matrix is singular if they include all levels of a column.
    noise : {"constant", "robust", "hc1"}
    sigma : float or None
        The noise's standard deviation, if it is known.
    """

    dataset: Dataset
    coding: LevelCoding
    problem: RegressionProblem
    noise: Noise
    sigma: float | None

    @property
    def rank(self) -> int:
        """The number of coefficients besides the intercept."""
        return len(self.coding.basis_indices)

    @cached_property
    def fit(self) -> SubmodelFit:
        """Least squares on all features."""
        return fit_submodel(self.problem, self.coding.basis_indices)

    @property
    def df(self) -> float:
        """The degrees of freedom of `variance`."""
        return np.inf if self.sigma else self.problem.df - self.rank

    @property
    def variance(self) -> float:
        """The noise variance: the given one, or else the residual variance."""
        if self.sigma:
            return self.sigma**2
        if self.df < 1:
            raise DataError(
                f"{self.problem.row_count:,.0f} rows are too few to estimate the noise level with {self.rank:,} "
                "features. Pass sigma=, or use SelectiveLasso."
            )
        return self.fit.variance

    @cached_property
    def canonical_order(self) -> Array:
        """The indices of the terms, sorted by column name and then by a level's frequency.

        Random draws are assigned in this order, so they depend on neither the column order nor the names of levels.
        """
        ranks = np.zeros(self.problem.feature_count, dtype=np.intp)
        for indices in self.coding.level_groups:
            ranks[indices] = np.arange(len(indices))
        keys = [(len(term.column), term.column, rank) for term, rank in zip(self.problem.terms, ranks, strict=True)]
        return np.array(sorted(range(len(keys)), key=keys.__getitem__))

    @cached_property
    def canonical_signs(self) -> Array:
        """A sign for each term, under which a binary column does not depend on which of its levels sorts first."""
        is_binary = [term.column in self.coding.design.references for term in self.problem.terms]
        return np.where(np.array(is_binary) & (self.problem.score < 0), -1.0, 1.0)

    def estimate_effects(self, model: Array) -> LinearEstimates:
        """Return least squares on the terms `model`, in their units.

        If `model` has all levels of a column, each is compared with the others. Otherwise it is compared with those
        that are not in `model`.
        """
        is_full = len(model) == self.problem.feature_count
        fit = self.fit if is_full else fit_submodel(self.problem, self.coding.drop_redundant_levels(model))
        estimates = estimate_least_squares(self.problem, fit, np.arange(len(fit.support)))
        if len(fit.support) == len(model) and (fit.support == model).all():
            return estimates
        contrasts = np.eye(self.problem.feature_count)
        for indices in self.coding.level_groups:
            if np.isin(indices, model).all():
                contrasts[np.ix_(indices, self.coding.basis_indices)] = self.coding.contrasts[indices].toarray()
        return estimates.combine(csr_array(contrasts[np.ix_(model, fit.support)]), self.problem)

    def compute_covariance(
        self, estimates: LinearEstimates, output: Literal["variances", "matrix"] = "variances"
    ) -> Covariance:
        """Return the covariance of `estimates`. Constant noise has the variance and df of the full model."""
        if self.noise != "constant":
            return compute_estimate_covariance(self.dataset, self.problem, estimates, self.noise, output=output)
        covariance = compute_estimate_covariance(
            self.dataset, self.problem, estimates, "constant", output=output, dispersion=self.variance
        )
        return replace(covariance, df=np.full(len(covariance.df), self.df))
