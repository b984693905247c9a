"""The class scores of one partition in Li and Zhao's protocols, and their weighted sum.

For Gaussian rows, the inverse of a within-class scatter W on v degrees of freedom has mean precision / (v - p - 1).
The published protocols ignore that, which inflates the scores relative to the log priors. The corrected ones use
(v - p - 1) W^-1, and weight each partition by the inverse of its variance. Heavy tails inflate W^-1 further, which
the rows' leverages measure.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dask_distinf.discriminant.fisher import ClassScores, solve_within_covariance
from dask_distinf.storage.saved import Floats
from dask_distinf.summaries.alignment import expand_to_terms, merge_term_pair
from dask_distinf.summaries.classes import iterate_class_matrices
from dask_distinf.summaries.column_moments import ColumnMoments
from dask_distinf.summaries.design import Exclusion, choose_design
from dask_distinf.summaries.moments_request import MomentsRequest, compute_table_moments
from dask_distinf.summaries.table import Table
from dask_distinf.summaries.terms import Label, Term, get_indices


@dataclass(frozen=True, kw_only=True)
class WeightedScoreSum:
    """The weighted sum of the scores of some partitions. It is merged in a tree, since it has C x p numbers.

    Attributes
    ----------
    terms : tuple of Term
    slopes : (classes, terms) array
    intercepts : array
        Empty in the two-round protocol.
    tail_bias : float
        The fraction by which heavy tails inflate the slopes.
    weight : float
        The sum of the weights, by which `slopes`, `intercepts` and `tail_bias` are multiplied.
    partition_count, row_count : int
    exclusions : dict
        The terms that every one of these partitions excluded.
    """

    terms: tuple[Term, ...]
    slopes: Floats
    intercepts: Floats
    tail_bias: float
    weight: float
    partition_count: int
    row_count: int
    exclusions: dict[str, Exclusion]

    def __add__(self, other: WeightedScoreSum) -> WeightedScoreSum:
        terms = merge_term_pair(self.terms, other.terms)
        return WeightedScoreSum(
            terms=terms,
            slopes=expand_to_terms(self.slopes, self.terms, terms) + expand_to_terms(other.slopes, other.terms, terms),
            intercepts=self.intercepts + other.intercepts,
            tail_bias=self.tail_bias + other.tail_bias,
            weight=self.weight + other.weight,
            partition_count=self.partition_count + other.partition_count,
            row_count=self.row_count + other.row_count,
            exclusions={name: exclusion for name, exclusion in self.exclusions.items() if name in other.exclusions},
        )


class ScoreSumsByClasses(dict[tuple[Label | None, ...], WeightedScoreSum]):
    """A separate sum for each set of classes that some partition contains."""

    def __add__(self, other: ScoreSumsByClasses) -> ScoreSumsByClasses:
        merged = {classes: self[classes] + other[classes] for classes in self.keys() & other}
        return ScoreSumsByClasses(self | other | merged)


@dataclass(frozen=True, kw_only=True)
class LocalDiscriminant:
    """The computation on one partition. `published` selects the uncorrected form."""

    features: tuple[str, ...]
    target: str
    published: bool

    def fit_one_shot(self, table: Table) -> tuple[ColumnMoments, ScoreSumsByClasses]:
        """Return the partition's class moments, and its complete rule."""
        class_moments, score_sum = self._fit(table)
        return class_moments, ScoreSumsByClasses({} if score_sum is None else {class_moments.labels: score_sum})

    def apply_precision(
        self, terms: tuple[Term, ...], table: Table, mean_differences: Floats
    ) -> WeightedScoreSum | None:
        """Return the partition's precision matrix times the global `mean_differences`, which are over `terms`."""
        return self._fit(table, terms, mean_differences)[1]

    def _fit(
        self, table: Table, global_terms: tuple[Term, ...] = (), mean_differences: Floats | None = None
    ) -> tuple[ColumnMoments, WeightedScoreSum | None]:
        moments = compute_table_moments(table, MomentsRequest(self.features, (self.target,)))
        class_moments = ColumnMoments.from_moments(moments)
        sizes = class_moments.sizes
        df = moments.n - len(sizes)
        if df < 1:
            return class_moments, None
        within = moments.scatters.sum(axis=0)
        design = choose_design(replace(moments.pool(), scatters=within[None]), self.features)
        p = len(design.terms)
        if df <= (p if self.published else p + 3):
            return class_moments, None
        indices = get_indices(design.terms, class_moments.terms)
        within = within[np.ix_(indices, indices)]
        means = class_moments.means[:, indices]
        divisor = moments.n if self.published else df - p - 1
        if mean_differences is None:
            center = sizes @ means / moments.n
            slopes = divisor * solve_within_covariance(within, within.diagonal(), (means - center).T)
            intercepts = ClassScores.from_slopes(slopes, means, center).intercepts
            intercepts += 0 if self.published else p / (2 * sizes)
            precision = (df - p - 1) / (moments.n * float((1 / sizes).sum()))
        else:
            right_side = mean_differences[:, get_indices(design.terms, global_terms)].T
            slopes = divisor * solve_within_covariance(within, within.diagonal(), right_side)
            intercepts = np.zeros(0)
            precision = (df - p) * (df - p - 3) / max(df - p - 1, 1)
        weight = 1.0 if self.published else precision
        tail_bias = (
            0.0 if self.published or not p else self._estimate_tail_bias(table, class_moments, design.terms, within)
        )
        return class_moments, WeightedScoreSum(
            terms=class_moments.terms,
            slopes=weight * expand_to_terms(slopes.T, design.terms, class_moments.terms),
            intercepts=weight * intercepts,
            tail_bias=weight * tail_bias,
            weight=weight,
            partition_count=1,
            row_count=class_moments.tally.used,
            exclusions=design.exclusions,
        )

    def _estimate_tail_bias(
        self, table: Table, class_moments: ColumnMoments, terms: Sequence[Term], within: Floats
    ) -> float:
        """Return the fraction by which heavy tails inflate W^-1, to second order in the leverages.

        The leverage g of a Gaussian row has a beta distribution, and W^-1 is proportional to the mean of g / (1 - g).
        """
        p = len(terms)
        df = class_moments.sizes.sum() - len(class_moments.labels)
        inverse = solve_within_covariance(within, within.diagonal(), np.eye(p))
        means = class_moments.means[:, get_indices(terms, class_moments.terms)]
        squared_leverages = 0.0
        for index, rows in iterate_class_matrices(
            table, self.features, self.target, terms, class_moments.labels, means
        ):
            if (size := class_moments.sizes[index]) > 1:
                squared_leverages += np.sum(np.vecdot(rows @ inverse, rows) ** 2) * size / (size - 1)
        mean_leverage = p / df
        excess = squared_leverages / df - mean_leverage * (p + 2) / (df + 2)
        return excess / (mean_leverage * (1 - mean_leverage) ** 2)
