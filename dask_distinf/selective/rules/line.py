"""Lines through a regression problem, along which inference moves its score, and projections of its features."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dask_distinf.models.problem import RegressionProblem
from dask_distinf.models.remote_gram import RemoteGram
from dask_distinf.numerics.gram import DenseGram, Gram
from dask_distinf.numerics.psd import invert_psd
from dask_distinf.summaries.blocks import Array


def solve_gram(problem: RegressionProblem, right_side: Array) -> Array:
    """Return a solution of ``X'X x = right_side``."""
    assert isinstance(problem.gram, DenseGram | RemoteGram)
    return problem.gram.solve(right_side)


@dataclass(frozen=True, eq=False)
class Line:
    """The problems whose score is ``problem.score + t * direction``. The observed one is at t = 0.

    `known_shift` saves computing `shift`. `contrast` is optional too: a vector v such that X'X v is zero outside the
    features that are tested, which lets the lasso bound the part of the line that it has to trace.
    """

    problem: RegressionProblem
    direction: Array
    known_shift: Array | None = None
    contrast: Array | None = None

    @classmethod
    def from_point(cls, problem: RegressionProblem) -> Line:
        """Return a line with no direction, so that a rule can select with the code that traces a line."""
        return cls(problem, np.zeros(problem.feature_count), known_shift=np.zeros(problem.feature_count))

    @cached_property
    def scores(self) -> Array:
        """The score at zero and the direction, as two columns."""
        scores = np.empty((len(self.direction), 2))
        scores[:, 0] = self.problem.score
        scores[:, 1] = self.direction
        return scores

    @cached_property
    def shift(self) -> Array:
        """The vector such that the line's targets are ``y + t * X @ shift``."""
        return solve_gram(self.problem, self.direction) if self.known_shift is None else self.known_shift

    @cached_property
    def totals(self) -> Array:
        """The coefficients of y'y as a quadratic in t."""
        return np.array([self.problem.total, 2 * self.shift @ self.problem.score, self.shift @ self.direction])

    def with_problem(self, problem: RegressionProblem) -> Line:
        """Return the line that the same change of the target traces for other rows."""
        return Line(problem, problem.gram.multiply(self.shift), known_shift=self.shift)

    def with_origin(self, t: float) -> Line:
        """Return the same line with its zero at `t`."""
        return Line(self.problem.shift_target(t * self.shift), self.direction, known_shift=self.shift)


class Projection:
    """The residuals of all features on those of `model`. `is_independent` marks the features that have any."""

    def __init__(self, gram: Gram, model: Array) -> None:
        self.model = model
        self.columns = gram.get_rows(model).T
        self.inverse = invert_psd(self.columns[model])
        self.slopes = self.columns @ self.inverse
        self.residual_squares = gram.diagonal - np.einsum("ij,ij->i", self.slopes, self.columns)
        self.residual_squares[model] = 0
        self.is_independent = self.residual_squares > 1e-12 * (1 + np.einsum("ij,ij->i", self.slopes, self.slopes))

    @property
    def residual_norms(self) -> Array:
        """The norm of each feature's residuals, or infinity if it has none."""
        return np.sqrt(np.where(self.is_independent, self.residual_squares, np.inf))

    def compute_residual_scores(self, scores: Array) -> Array:
        """Return the cross-products of the features with the residuals of the targets that have `scores`."""
        return scores - self.slopes @ scores[self.model]

    def compute_rss(self, line: Line) -> Array:
        """Return the coefficients of the model's residual sum of squares as a quadratic in t."""
        if refined_fit := line.problem.refined_fit:
            excess = refined_fit.compute_explained(self.compute_residual_scores(line.scores))
            return np.array([refined_fit.rss + excess[0, 0], 2 * excess[0, 1], excess[1, 1]])
        scores = line.scores[self.model]
        explained = scores.T @ self.inverse @ scores
        return line.totals - np.array([explained[0, 0], 2 * explained[0, 1], explained[1, 1]])
