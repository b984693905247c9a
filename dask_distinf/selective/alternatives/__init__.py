"""Methods that account for selection without conditioning on it."""

from dask_distinf.selective.alternatives.covariance import CovarianceTest
from dask_distinf.selective.alternatives.knockoffs import Knockoffs
from dask_distinf.selective.alternatives.simultaneous import SimultaneousIntervals

__all__ = ["CovarianceTest", "Knockoffs", "SimultaneousIntervals"]
