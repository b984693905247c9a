"""Tests of the structure of a noisy matrix: its rank, and a raised block in it."""

from dask_distinf.matrices.rank import RankTestResult, rank_test
from dask_distinf.matrices.submatrix import SubmatrixTestResult, submatrix_test

__all__ = ["RankTestResult", "SubmatrixTestResult", "rank_test", "submatrix_test"]
