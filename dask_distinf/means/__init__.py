"""Tests and estimates of mean vectors."""

from dask_distinf.means.api import mean_test
from dask_distinf.means.estimate import MeanEstimate, estimate_mean
from dask_distinf.means.result import MeanTestResult

__all__ = ["MeanEstimate", "MeanTestResult", "estimate_mean", "mean_test"]
