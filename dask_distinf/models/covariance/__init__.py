"""The robust covariance of linear contrasts of a fitted model's score, by row or by cluster."""

from dask_distinf.models.covariance.clusters import finalize_cluster_scores, sum_cluster_scores
from dask_distinf.models.covariance.compute import MIN_SANDWICH_ROWS, choose_noise, compute_covariance
from dask_distinf.models.covariance.finalize import shrink_sandwich_variance
from dask_distinf.models.covariance.records import Covariance, FittedModel, Noise, SandwichSums, SparseContrasts

__all__ = [
    "MIN_SANDWICH_ROWS",
    "Covariance",
    "FittedModel",
    "Noise",
    "SandwichSums",
    "SparseContrasts",
    "choose_noise",
    "compute_covariance",
    "finalize_cluster_scores",
    "shrink_sandwich_variance",
    "sum_cluster_scores",
]
