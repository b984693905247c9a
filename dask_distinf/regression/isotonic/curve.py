"""`Curve`: the piecewise linear predictor of an isotonic fit, in Python and in SQL."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from dask_distinf.engine.inputs import to_tabular
from dask_distinf.errors import require_columns
from dask_distinf.prediction.counts import PredictionCounts
from dask_distinf.prediction.rule import predict_rows, require_width
from dask_distinf.storage.saved import Floats, saved_keys
from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.table import Table
from dask_distinf.summaries.terms import Label, Term

if TYPE_CHECKING:
    from sqlglot import Dialect

    from dask_distinf.prediction.sql import Node

_DEFAULT_FEATURE_NAME = "x0"


def to_column(X: Any) -> Any:
    """Return `X`, with a list or a vector converted to a matrix of one column."""
    X = np.asarray(X) if isinstance(X, list | tuple) else X
    return X[:, None] if getattr(X, "ndim", None) == 1 and not hasattr(X, "to_frame") else X


@saved_keys("feature", "low", "high", "levels", "fills")
@dataclass(frozen=True, eq=False)
class Curve:
    """`levels[i]` from `low[i]` to `high[i]`, linear in between, and constant beyond the ends.

    It has the interface of `LinearRule`.

    Parameters
    ----------
    feature : str
    low, high, levels : array
    fills : dict
        The value that replaces a missing feature. Without one, the prediction is null.
    """

    feature: str
    low: Floats
    high: Floats
    levels: Floats
    fills: dict[str, Label] = field(default_factory=dict)

    classes: ClassVar[None] = None

    def __post_init__(self) -> None:
        if self.levels.ndim != 1 or not len(self.levels) or not self.low.shape == self.high.shape == self.levels.shape:
            raise ValueError("the levels do not match their ranges")
        x, y = self._knots
        if not (np.isfinite([x, y]).all() and (np.diff(x) >= 0).all()):
            raise ValueError("the ranges are not finite and in order")

    @cached_property
    def _knots(self) -> tuple[Array, Array]:
        return np.column_stack([self.low, self.high]).ravel(), np.repeat(self.levels, 2)

    @property
    def input_columns(self) -> list[str]:
        return [self.feature]

    def interpolate(self, x: Array) -> Array:
        """Return the curve's values at `x`."""
        return np.interp(x, *self._knots)

    def evaluate(self, table: Table) -> Array:
        """Return one partition's predictions."""
        table = table.fill_missing(self.fills)
        table.require_numbers(self.feature)
        values = self.interpolate(table.get_numbers(self.feature))
        return np.where(table.get_missing_mask(self.feature), np.nan, values)

    def evaluate_with_counts(self, table: Table) -> tuple[Array, PredictionCounts]:
        """Return what `evaluate` does, and the count of null predictions."""
        predictions = self.evaluate(table)
        return predictions, PredictionCounts.from_predictions(predictions, unseen_masks={})

    def make_meta(self) -> pd.Series:
        """Return an empty result, as Dask's metadata."""
        return pd.Series(name="prediction", dtype=float)

    def match_columns(self, X: Any) -> tuple[Curve, Any]:
        """Return the curve and `X` with one name for the feature. If either has none, `X` must be one column."""
        X = to_tabular(to_column(X))
        names = [str(label) for label in getattr(X, "columns", [])]
        if self.feature in names or (names and self.feature != _DEFAULT_FEATURE_NAME):
            require_columns(self.input_columns, names)
            return self, X
        require_width(len(names) or X.shape[1], 1)
        name = names[0] if names else _DEFAULT_FEATURE_NAME
        return replace(self, feature=name, fills=dict(zip([name], self.fills.values(), strict=False))), X

    def apply(self, X: Any) -> Any:
        """Return the predictions for user input: a NumPy array for input in memory, and lazy for Dask input."""
        curve, X = self.match_columns(X)
        return predict_rows(X, curve.input_columns, curve.evaluate_with_counts, self.make_meta())

    def to_sql(self, dialect: str) -> str:
        """Return one SQL expression that gives what `evaluate` gives."""
        from dask_distinf.prediction.sql import generate_sql

        return generate_sql(self._build_search, dialect, self.input_columns, self.input_columns)

    def _build_search(self, engine: Dialect) -> Node:
        """Return a binary search among the knots, as nested CASE expressions."""
        from sqlglot import exp

        from dask_distinf.prediction.sql import (
            MAX_FINITE,
            build_case,
            build_literal,
            build_numeric_column,
            build_range_check,
        )

        knots, first_indices = np.unique(self._knots[0], return_index=True)
        x = knots.tolist()
        y = self._knots[1][first_indices].tolist()

        def build_feature() -> Node:
            return build_numeric_column(Term(self.feature), engine)

        def build_branch(start: int, stop: int) -> Node:
            """Return the expression for values from `x[start]` up to `x[stop]`, where -1 and `len(x)` mean no bound."""
            if stop - start > 1:
                middle = (start + stop) // 2
                is_below = exp.LT(this=build_feature(), expression=build_literal(x[middle]))
                return build_case([(is_below, build_branch(start, middle))], default=build_branch(middle, stop))
            if start < 0 or stop == len(x) or y[start] == y[stop]:
                return build_literal(y[max(start, 0)])
            slope = build_literal((y[stop] - y[start]) / (x[stop] - x[start]))
            offset = exp.Paren(this=exp.Add(this=build_feature(), expression=build_literal(-x[start])))
            return exp.Add(this=build_literal(y[start]), expression=exp.Mul(this=slope, expression=offset))

        fill = self.fills.get(self.feature)
        missing = None if fill is None else build_literal(float(self.interpolate(np.array(float(fill)))))
        return build_case([(build_range_check(build_feature(), MAX_FINITE), build_branch(-1, len(x)))], default=missing)
