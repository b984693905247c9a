"""Marginal screening, alone and before the lasso."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from dask_distinf.models.problem import RegressionProblem
from dask_distinf.numerics.regions import Interval, Region, intersect_regions, unite_intervals
from dask_distinf.selective.rules.base import TIE_FACTOR, AffineSelection, Selection
from dask_distinf.selective.rules.lasso import Lasso
from dask_distinf.selective.rules.line import Line
from dask_distinf.summaries.blocks import Array

# With more pairs of an active and an inactive feature, the inactive ones are first reduced to their convex hull.
_MAX_PAIRS = 50_000


@dataclass(frozen=True)
class Screening:
    """Selects the `k` features with the largest absolute cross-product with the target. The earlier wins a tie."""

    k: int

    def select(self, problem: RegressionProblem) -> ScreeningSelection:
        magnitudes = np.abs(problem.score / problem.penalty_scales)
        k = min(self.k, int(np.count_nonzero(problem.gram.diagonal)))
        if k == problem.feature_count:
            return ScreeningSelection(self, problem, np.arange(k))
        threshold = np.partition(magnitudes, -k)[-k]
        magnitudes = np.where(np.abs(magnitudes - threshold) <= (TIE_FACTOR - 1) * threshold, threshold, magnitudes)
        return ScreeningSelection(self, problem, np.sort(np.argsort(-magnitudes, kind="stable")[:k]))


class ScreeningSelection(AffineSelection):
    def __init__(self, rule: Screening, problem: RegressionProblem, active: Array) -> None:
        super().__init__(rule, problem, active)
        self.signs = np.copysign(1.0, problem.score[active])

    def find_inclusion_region(self, line: Line, window: Interval, group: Array) -> Region:
        scores = line.scores / self.problem.penalty_scales[:, None]
        region: Region = []
        for index in group[np.argsort(-np.abs(scores[group, 0]))]:
            region = unite_intervals([*region, *_find_top_region(scores, index, len(self.active), window)])
            if region == [window]:
                break
        return region

    def find_sign_patterns(self, line: Line, window: Interval) -> Iterable[Array]:
        offsets, slopes = line.scores[self.active].T
        zeros = -offsets[slopes != 0] / slopes[slopes != 0]
        edges = np.sort([*window, *zeros[(window[0] < zeros) & (zeros < window[1])]])
        return np.copysign(1.0, offsets + np.outer((edges[:-1] + edges[1:]) / 2, slopes))

    def compute_slacks(self, scores: Array, patterns: Iterable[Array]) -> Iterable[Array]:
        scores = scores / self.problem.penalty_scales[:, None]
        competitors = np.concatenate([scores[self.inactive], -scores[self.inactive], np.zeros_like(scores[:1])])
        if len(competitors) * len(self.active) > _MAX_PAIRS and len(competitors) > 8:
            from scipy.spatial import ConvexHull  # Slow to import, and seldom needed.

            normalized = competitors / (np.abs(competitors).max(axis=0) + 1e-300)
            competitors = competitors[ConvexHull(normalized, qhull_options="QJ").vertices]
        for signs in patterns:
            magnitudes = TIE_FACTOR * signs[:, None] * scores[self.active]
            yield (magnitudes[:, None] - competitors).reshape(-1, scores.shape[1])


def _find_top_region(scores: Array, index: int, k: int, window: Interval) -> Region:
    """Return where fewer than `k` of the lines `scores` are larger in absolute value than the line `index`."""
    low, high = window
    competitors = np.delete(scores, index, axis=0)
    # A competitor is larger where the product of these two linear factors is positive.
    factors = np.stack([competitors - TIE_FACTOR * scores[index], competitors + TIE_FACTOR * scores[index]])
    offsets, slopes = np.moveaxis(factors, -1, 0)
    is_positive = offsets + slopes * low > 0
    is_larger = is_positive[0] == is_positive[1]
    has_root = is_positive != (offsets + slopes * high > 0)
    roots = np.sort(np.where(has_root, -offsets / np.where(has_root, slopes, 1), np.inf), axis=0).ravel()
    changes = np.outer([1, -1], np.where(is_larger, -1, 1)).ravel()
    order = np.argsort(roots, kind="stable")[: has_root.sum()]
    edges = np.concatenate([[low], roots[order].clip(low, high), [high]])
    is_top = np.cumsum(np.concatenate([[is_larger.sum()], changes[order]])) < k
    return unite_intervals(zip(edges[:-1][is_top].tolist(), edges[1:][is_top].tolist(), strict=True))


@dataclass(frozen=True)
class ScreenedLasso:
    """Applies `screening`, and then `lasso` to the features that it retains."""

    screening: Screening
    lasso: Lasso

    def select(self, problem: RegressionProblem) -> ScreenedLassoSelection:
        return ScreenedLassoSelection(self, problem)


class ScreenedLassoSelection(Selection):
    def __init__(self, rule: ScreenedLasso, problem: RegressionProblem) -> None:
        self.screening = rule.screening.select(problem)
        retained = self.screening.active
        weights = np.broadcast_to(rule.lasso.weights, problem.feature_count)[retained]
        subproblem = problem.take(retained, self.screening.columns[retained])
        self.lasso = replace(rule.lasso, weights=weights).select(subproblem)
        super().__init__(rule, problem, retained[self.lasso.active])
        self.coef = np.zeros(problem.feature_count)
        self.coef[retained] = self.lasso.coef

    def find_sign_region(self, line: Line, window: Interval) -> Region:
        subline = Line(self.lasso.problem, line.direction[self.screening.active])
        return intersect_regions(
            self.screening.find_model_region(line, window), self.lasso.find_sign_region(subline, window)
        )
