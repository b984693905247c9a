"""The sandwich's sums over independent clusters, from one shuffled pass.

The exact CR2 correction of Bell and McCaffrey needs each cluster's own Hessian, which is too large to shuffle. Here a
cluster's score is split into the part due to its mean residual and the rest, and each part is corrected by a scalar
leverage. This equals CR2 for features that are constant within clusters, and HC2 for clusters of one row.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dask_distinf.engine.reduction import sum_messages
from dask_distinf.models.covariance.finalize import compute_design_df
from dask_distinf.models.covariance.records import (
    Contrasts,
    Covariance,
    FittedModel,
    Output,
    ResidualSums,
    SandwichSums,
)
from dask_distinf.models.likelihood import Likelihood
from dask_distinf.numerics.influence import SATURATED_LEVERAGE, add_cluster_rows, add_cluster_squares, compute_inflation
from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.table import Table

_CHUNK_VALUES = 150_000  # Clusters are reduced in chunks that stay in the processor's cache.
# A contrast is not estimable if saturated clusters have more than this fraction of its working variance.
_MAX_SATURATED_FRACTION = 0.25


def sum_cluster_scores(scores: Array, variances: Array, leverage: Array) -> SandwichSums:
    """Return the sums of some clusters, with the k x k meat.

    Parameters
    ----------
    scores : array of shape (clusters, parts, k)
        Each part's contribution to the error of each estimate.
    variances : array of shape (clusters, parts, k or 1)
        The parts' variances if all rows are independent, up to a factor for each estimate.
    leverage : array of shape (clusters, parts, k or 1)
        The fraction of a part's variance that fitting removes from its residuals.
    """
    sums, totals = _sum_corrected_scores(scores, variances, leverage)
    return sums._replace(meat=totals.T @ totals)


def _sum_corrected_scores(scores: Array, variances: Array, leverage: Array) -> tuple[SandwichSums, Array]:
    """Return the sums without a meat, and each cluster's corrected scores."""
    is_saturated = leverage > SATURATED_LEVERAGE
    inflation = compute_inflation(leverage)
    totals = (scores * np.sqrt(inflation)).sum(axis=1)
    squares = totals * totals
    sums = SandwichSums(
        unit_count=len(scores),
        meat=None,
        squares=squares.sum(axis=0),
        fourths=np.einsum("gk,gk->k", squares, squares),
        jackknife=((scores * inflation).sum(axis=1) ** 2 - squares).sum(axis=0),
        variances=variances.sum(axis=0),
        saturated=(variances * is_saturated).sum(axis=0),
        variance_products=np.einsum("gpk,gqk->pqk", variances * inflation, variances * ~is_saturated),
    )
    return sums, totals


def find_estimable(sums: SandwichSums) -> Array:
    """Return the mask of the contrasts whose variance the clusters' residuals can estimate."""
    return sums.saturated.sum(axis=0) <= _MAX_SATURATED_FRACTION * sums.variances.sum(axis=0)


def finalize_cluster_scores(sums: SandwichSums) -> Covariance:
    """Return the k x k CR2 covariance and the Bell-McCaffrey degrees of freedom, from the total of the sums."""
    assert sums.meat is not None
    df = np.maximum(compute_design_df(sums, np.ones(len(sums.variances))), 1).clip(max=sums.unit_count - 1)
    return Covariance(
        variances=sums.squares,
        df=np.broadcast_to(df * find_estimable(sums), sums.squares.shape),
        matrix=sums.meat,
        cluster_count=int(sums.unit_count),
    )


class ClusterTotals(NamedTuple):
    """The message of a bucket of clusters."""

    sums: SandwichSums
    row_squares: float = 0.0
    row_variance: float = 0.0
    mean_leverage: float = 0.0  # The sum of the leverages of the clusters' means.


@dataclass(frozen=True, kw_only=True)
class ClusterPlan:
    """What a bucket needs to reduce its clusters. Residuals are in units of `residual_scale`."""

    model: FittedModel
    contrasts: Contrasts
    output: Output
    residual_scale: float
    is_corrected: bool
    with_score_variances: bool

    def reduce_clusters(self, values: Array) -> ClusterTotals:
        """Return the totals, given a row for each cluster with the sums of `sum_partition_clusters`."""
        chunk_size = max(_CHUNK_VALUES // values.shape[1], min(values.shape[1], 1024))
        totals = None
        for start in range(0, len(values), chunk_size):
            totals = sum_messages([totals, self._reduce_chunk(values[start : start + chunk_size])])
        assert totals is not None
        return totals

    def _reduce_chunk(self, values: Array) -> ClusterTotals:
        predictor = self.model.likelihood.predictor
        width = 1 + len(predictor.terms)
        values = np.asfortranarray(values)
        full_scores = values[:, width - predictor.size : width]
        scores = self.contrasts.apply(full_scores)
        score_squares = np.einsum("gj,gj->j", full_scores, full_scores) if self.with_score_variances else None
        if not self.is_corrected:
            sums, _ = _sum_corrected_scores(scores[:0, None], scores[:0, None], scores[:0, None])
            sums = sums._replace(unit_count=len(values), squares=np.einsum("gk,gk->k", scores, scores))
            return ClusterTotals(
                sums._replace(meat=self._compute_meat(full_scores, scores), score_squares=score_squares)
            )

        feature_sums = values[:, 2 * width - predictor.size : 2 * width]
        variances = values[:, 2 * width : -2]
        row_squares, row_variance = values[:, -2:].T
        residuals = values[:, 0]
        weights = np.maximum(values[:, width], 1e-300)
        fitted_sums = feature_sums[:, self.model.support]
        mean_leverage = np.einsum("gj,gj->g", fitted_sums @ self.model.inverse_hessian, fitted_sums) / weights
        mean_influence = self.contrasts.apply(feature_sums) / weights[:, None]
        between_scores = mean_influence * residuals[:, None]
        between_variances = mean_influence**2 * weights[:, None]
        # The contrasts have unit variance, and a cluster's share of that is a lower bound of its leverage.
        sums, totals = _sum_corrected_scores(
            _stack_parts(between_scores, scores - between_scores),
            _stack_parts(between_variances, np.maximum(variances - between_variances, 0)),
            _stack_parts(np.maximum(mean_leverage[:, None], variances), variances),
        )
        is_informative = mean_leverage <= SATURATED_LEVERAGE
        squares = residuals[is_informative] ** 2 / (1 - mean_leverage[is_informative])
        between = ResidualSums(
            unit_count=len(squares),
            squares=squares.sum(),
            fourths=squares @ squares,
            variance=weights[is_informative].sum(),
        )
        return ClusterTotals(
            sums._replace(meat=self._compute_meat(full_scores, totals), residuals=between, score_squares=score_squares),
            row_squares=row_squares.sum(),
            row_variance=row_variance.sum(),
            mean_leverage=mean_leverage.sum(),
        )

    def _compute_meat(self, full_scores: Array, scores: Array) -> Array | None:
        if self.output == "variances":
            return None
        return (full_scores if self.output == "cross" else scores).T @ scores


def _stack_parts(between: Array, within: Array) -> Array:
    """Return an array of shape (clusters, 2, k) that is contiguous along the clusters."""
    return np.array([between.T, within.T]).transpose(2, 0, 1)


def sum_partition_clusters(
    table: Table,
    codes: Array,
    cluster_count: int,
    likelihood: Likelihood,
    coef: Array,
    residual_scale: float,
    contrasts: Contrasts | None,
) -> tuple[Array, Array]:
    """Return a row of sums for each cluster of `table`, and the mask of the clusters that have an observation.

    The sums are the weighted residual and the score of each term. With `contrasts`, they go on with the working
    variance, its product with each term, the working variance of each contrast, and two sums for the dispersion.
    """
    predictor = likelihood.predictor
    rows = predictor.read_rows(table)
    width = 1 + len(predictor.terms)
    totals = np.zeros((cluster_count, width if contrasts is None else 2 * width + contrasts.count + 2))
    is_used = np.zeros(cluster_count, dtype=bool)
    for fitted in likelihood.iterate_residuals(rows, coef):
        block = fitted.batch.block
        weights = np.broadcast_to(fitted.batch.weights, len(block))
        clusters = codes[block.indices]
        is_used[clusters if predictor.weights is None else clusters[weights > 0]] = True
        residuals = fitted.residual / residual_scale
        add_cluster_rows(totals, clusters, block.dense, block.codes, rows.order, residuals * weights, 0)
        if contrasts is not None:
            variances = fitted.curvature * weights
            add_cluster_rows(totals, clusters, block.dense, block.codes, rows.order, variances, width)
            influence = np.ascontiguousarray(contrasts.compute_influence(predictor, block).T)
            add_cluster_squares(totals, clusters, influence, variances, 2 * width)
            counts = weights if predictor.weight_type == "frequency" else weights > 0
            standard_deviations = np.sqrt([weights * residuals**2, counts * fitted.curvature])
            add_cluster_squares(totals, clusters, standard_deviations, np.ones(len(block)), totals.shape[1] - 2)
    if predictor.dense_width < len(predictor.terms):
        indicator_center = np.where([term.level is None for term in predictor.terms], 0, predictor.center)
        for start in [0] if contrasts is None else [0, width]:
            totals[:, start + 1 : start + width] -= totals[:, start, None] * indicator_center
    return totals, is_used
