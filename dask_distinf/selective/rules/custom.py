"""Selection events that a user supplies: inequalities in the score, or any function of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_distinf.errors import DataError, ParameterError
from dask_distinf.models.problem import RegressionProblem
from dask_distinf.numerics.regions import (
    Interval,
    Region,
    intersect_regions,
    solve_linear_inequalities,
    solve_quadratic_inequalities,
    unite_intervals,
)
from dask_distinf.selective.rules.base import TIE_FACTOR, Selection
from dask_distinf.selective.rules.line import Line
from dask_distinf.summaries.blocks import Array

QuadraticConstraint = tuple[Any, Any, float]

# A function is evaluated on a grid with this step, in standard errors, within this radius of the observed score.
_GRID_STEP = 0.05
_GRID_RADIUS = 12.0
_MAX_OUTER_POINTS = 500
_BISECTION_STEPS = 32


def validate_array(name: str, values: Any, shape: tuple[int | None, ...]) -> Array:
    """Return the option `name` as a finite array of `shape`, in which None stands for any length."""
    try:
        array = np.array(values, dtype=np.float64, ndmin=len(shape))
    except TypeError, ValueError:
        raise ParameterError(f"{name} must be an array of numbers.") from None
    if array.ndim != len(shape) or any(
        expected not in (None, actual) for expected, actual in zip(shape, array.shape, strict=True)
    ):
        expected_shape = ", ".join("any" if length is None else str(length) for length in shape)
        raise ParameterError(f"{name} must have shape ({expected_shape}), and has {array.shape}.")
    if not np.isfinite(array).all():
        raise ParameterError(f"{name} must be finite.")
    return array


@dataclass(frozen=True, eq=False)
class Constraints:
    """``A z <= b``, and ``z'Qz + a'z <= c`` for each `(Q, a, c)` of `quadratic`."""

    A: Array
    b: Array
    quadratic: list[QuadraticConstraint]

    @classmethod
    def from_options(cls, z: Array, A: Any, b: Any, quadratic: Sequence[QuadraticConstraint] | None) -> Constraints:
        """Return the constraints, after checking their shapes and that the observed `z` satisfies them."""
        if (A is None) != (b is None):
            raise ParameterError("A and b must be given together: the event is A z <= b.")
        size = len(z)
        A = np.zeros((0, size)) if A is None else validate_array("A", A, (None, size))
        b = np.zeros(0) if b is None else validate_array("b", b, (len(A),))
        forms = [
            (validate_array("Q", Q, (size, size)), validate_array("a", a, (size,)), float(validate_array("c", c, ())))
            for Q, a, c in quadratic or ()
        ]
        constraints = cls(A, b, forms)
        if not constraints.find_region(z, np.zeros(size), (-1, 1)):
            raise DataError("The data do not meet the constraints, so these are not the event that selected them.")
        return constraints

    def find_region(self, z: Array, direction: Array, window: Interval) -> Region:
        """Return where in `window` the point ``z + t * direction`` satisfies the constraints."""
        slack = self.b - self.A @ z + (TIE_FACTOR - 1) * (np.abs(self.A) @ np.abs(z))
        region = solve_linear_inequalities(np.column_stack([slack, -self.A @ direction]), window)
        rows = [
            (c - z @ Q @ z - a @ z, -(z @ (Q + Q.T) + a) @ direction, -direction @ Q @ direction)
            for Q, a, c in self.quadratic
        ]
        return intersect_regions(region, solve_quadratic_inequalities(np.array(rows), window)) if rows else region


def search_region(predicate: Callable[[float], bool], window: Interval) -> Region:
    """Return where `predicate(t)` is true, by a grid and bisection. An interval between grid points can be missed."""
    low, high = window
    inner_points = np.arange(-_GRID_RADIUS / _GRID_STEP, _GRID_RADIUS / _GRID_STEP) * _GRID_STEP
    outer_points = np.linspace(low, high, min(int((high - low) / _GRID_STEP) + 2, _MAX_OUTER_POINTS))
    grid = np.union1d(inner_points.clip(low, high), [low, high, *outer_points[np.abs(outer_points) > _GRID_RADIUS]])
    is_inside = np.array([predicate(t) for t in grid])
    edges = [low] if is_inside[0] else []
    for index in (is_inside[1:] != is_inside[:-1]).nonzero()[0]:
        left, right = grid[index : index + 2]
        for _ in range(_BISECTION_STEPS):
            middle = (left + right) / 2
            if predicate(middle) == is_inside[index]:
                left = middle
            else:
                right = middle
        edges.append((left + right) / 2)
    return unite_intervals(zip(edges[::2], [*edges[1::2], high], strict=False))


@dataclass(frozen=True)
class CustomRule:
    """Selects the indices ``choose(z)``, for the score z on the penalty's scale. `constraints` may give the event."""

    choose: Callable[[Array], Array]
    constraints: Constraints | None = None

    def select(self, problem: RegressionProblem) -> CustomSelection:
        return CustomSelection(self, problem, self.choose(problem.score / problem.penalty_scales))


class CustomSelection(Selection):
    rule: CustomRule

    def find_sign_region(self, line: Line, window: Interval) -> Region:
        z, direction = line.scores.T / self.problem.penalty_scales
        if self.rule.constraints:
            return self.rule.constraints.find_region(z, direction, window)
        return search_region(lambda t: np.array_equal(self.rule.choose(z + t * direction), self.active), window)

    find_model_region = find_sign_region  # The selection involves no signs.

    def find_inclusion_region(self, line: Line, window: Interval, group: Array) -> Region:
        z, direction = line.scores.T / self.problem.penalty_scales
        members = set(group.tolist())
        return search_region(lambda t: not members.isdisjoint(self.rule.choose(z + t * direction).tolist()), window)
