"""Regression with p-values and intervals that stay valid although the same data selected the features."""

from dask_distinf.selective.estimators.custom import SelectiveCustom
from dask_distinf.selective.estimators.greedy import (
    SelectiveLars,
    SelectiveScreening,
    SelectiveStepwise,
    SelectiveSubset,
)
from dask_distinf.selective.estimators.penalized import SelectiveLasso, SelectiveLassoCV, SelectiveSqrtLasso
from dask_distinf.selective.normal_means import SelectiveTestResult, selective_test

__all__ = [
    "SelectiveCustom",
    "SelectiveLars",
    "SelectiveLasso",
    "SelectiveLassoCV",
    "SelectiveScreening",
    "SelectiveSqrtLasso",
    "SelectiveStepwise",
    "SelectiveSubset",
    "SelectiveTestResult",
    "selective_test",
]
