"""The two ways to fit quantiles: Newton rounds on all rows, and the average of the partitions' fits."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from dask_distinf.engine.dataset import Dataset
from dask_distinf.engine.layout import LayoutCheck
from dask_distinf.errors import DataError, LimitError
from dask_distinf.models.averaging import average_local_fits
from dask_distinf.models.local_fits import LocalFit, require_same_design
from dask_distinf.models.specification import Model, Specification
from dask_distinf.models.subsampling import Subsampling
from dask_distinf.regression.quantile.errors import QuantileErrors, estimate_errors
from dask_distinf.regression.quantile.search import minimize_check_losses
from dask_distinf.regression.quantile.weighting import Weighting, compute_weighting
from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.design import Design
from dask_distinf.summaries.moments import Moments
from dask_distinf.summaries.row_counts import NanPolicy, RowCounts
from dask_distinf.summaries.table import Table

_MIN_TAIL_ROWS = 3
_MAX_HESSIAN_ENTRIES = 2**25
_AVERAGE = "method='average'"


@dataclass(frozen=True, kw_only=True)
class QuantileFit:
    """A fitted quantile regression. `estimates` has a row for each quantile, with the intercept first."""

    design: Design
    row_counts: RowCounts
    feature_stds: Array
    estimates: Array
    errors: QuantileErrors


def fit_global(
    dataset: Dataset, specification: Specification, quantiles: Array, *, nan_policy: NanPolicy
) -> QuantileFit:
    """Return the fit to all rows, which does not depend on the partitioning."""
    _require_memory(len(quantiles), dataset.count_terms(specification.features) + specification.intercept)
    with dataset.cache_partitions(specification.request.input_columns, "few") as cached:
        moments = cached.compute_moments(specification.request)
        moments.tally.enforce(nan_policy)
        model, weighting = _build_model(cached, specification, moments, quantiles, _MIN_TAIL_ROWS)
        smoother, solutions = minimize_check_losses(cached, model, weighting, quantiles)
        return QuantileFit(
            design=model.design,
            row_counts=moments.tally,
            feature_stds=model.feature_stds,
            estimates=np.array([solution.coef for solution in solutions]),
            errors=estimate_errors(cached, model, weighting, smoother, solutions, specification.cluster),
        )


def fit_average(
    dataset: Dataset, specification: Specification, quantiles: Array, *, nan_policy: NanPolicy, check_layout: bool
) -> QuantileFit:
    """Return the average of the partitions' fits, from one round."""
    _require_memory(len(quantiles), dataset.count_terms(specification.features) + specification.intercept)
    subsampling = Subsampling(partition_count=dataset.partition_count)
    average = average_local_fits(
        dataset,
        partial(_fit_partition, specification=specification, subsampling=subsampling),
        LayoutCheck(_AVERAGE, specification.request.columns, enabled=check_layout),
        nan_policy=nan_policy,
        broadcast=(quantiles,),
        extra_columns=[specification.weights],
        needs_replicates=True,
    )
    deviations = average.compute_deviations()
    return QuantileFit(
        design=average.design,
        row_counts=average.tally,
        feature_stds=average.partition_weights @ np.array([fit.details for fit in average.fits]),
        estimates=average.estimate,
        errors=QuantileErrors(
            covariances=np.einsum("mik,mjk->kij", deviations, deviations),
            df=np.full(len(quantiles), float(average.df)),
        ),
    )


def _require_memory(quantile_count: int, coefficient_count: int) -> None:
    if quantile_count * coefficient_count**2 > _MAX_HESSIAN_ENTRIES:
        raise LimitError(
            f"{quantile_count} quantile(s) of {coefficient_count:,} coefficients need too much memory: the number of "
            f"quantiles times the squared number of coefficients may be at most {_MAX_HESSIAN_ENTRIES:,}. Fit fewer "
            "at a time, or use fewer features."
        )


def _build_model(
    dataset: Dataset, specification: Specification, moments: Moments, quantiles: Array, min_tail_rows: int
) -> tuple[Model, Weighting]:
    model = specification.build_model(moments)
    _require_memory(len(quantiles), model.likelihood.predictor.size)
    weighting = compute_weighting(dataset, model)
    unit = "effective sample(s)" if specification.weight_type == "sampling" else "sample(s)"
    for quantile in quantiles:
        if round(weighting.row_count * min(quantile, 1 - quantile), 6) < min_tail_rows:
            raise DataError(
                f"quantile={quantile:g} has fewer than {min_tail_rows} of the {weighting.row_count:,.0f} {unit} "
                "beyond it, too few for an interval. Use a less extreme one."
            )
    return model, weighting


def _fit_partition(table: Table, quantiles: Array, specification: Specification, subsampling: Subsampling) -> LocalFit:
    def fit_rows(rows: Table, min_tail_rows: int) -> tuple[Model, Array]:
        dataset = Dataset.from_table(rows, specification.request.input_columns)
        moments = dataset.compute_moments(specification.request)
        model, weighting = _build_model(dataset, specification, moments, quantiles, min_tail_rows)
        _, solutions = minimize_check_losses(dataset, model, weighting, quantiles)
        return model, np.array([solution.coef for solution in solutions])

    def fit_subsample(rows: Table) -> Array:
        # With fewer rows beyond a quantile than coefficients the bias stops growing, so halving would not show it.
        subsample_model, subsample_estimates = fit_rows(rows, max(estimates.shape[1], _MIN_TAIL_ROWS))
        require_same_design([model.design, subsample_model.design], _AVERAGE)
        return subsample_estimates

    model, estimates = fit_rows(table, _MIN_TAIL_ROWS)
    return LocalFit(
        row_count=model.moments.n,
        estimate=estimates,
        design=model.design,
        bias=subsampling.estimate_relevant_bias(table, fit_subsample, estimates),
        details=model.feature_stds,
    )
