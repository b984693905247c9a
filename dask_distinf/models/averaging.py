"""Divide and conquer: one round in which each partition is fitted separately, and the weighted mean of the fits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from dask_distinf.engine.dataset import Dataset
from dask_distinf.engine.layout import LayoutCheck
from dask_distinf.engine.reduction import Reduction
from dask_distinf.errors import DataError
from dask_distinf.models.local_fits import LocalFit, SkippedFit, require_same_design
from dask_distinf.models.subsampling import SQUARE_ROOT
from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.design import Design
from dask_distinf.summaries.row_counts import NanPolicy, RowCounts
from dask_distinf.summaries.table import Table

type FitPartition = Callable[..., LocalFit | SkippedFit]
type AlignFits = Callable[[list[LocalFit], Any], list[LocalFit]]

BIAS_ASSUMPTION = (
    "The rows are partitioned at random. Averaging reduces the variance of the local fits but not their bias, so the "
    "standard errors include an estimate of that bias, from fits on halves of each partition."
)


@dataclass(frozen=True, kw_only=True)
class Average:
    """The weighted mean of local fits.

    Parameters
    ----------
    fits : list of LocalFit
        Aligned, and in partition order.
    rate : float
        The power of `row_count` that weights a fit which has no `precision`.
    tally : RowCounts
        Of all partitions, skipped ones included.
    summary : object
        The sum of the partitions' summaries.
    check : LayoutCheck
        It names the method in error messages.
    """

    fits: list[LocalFit]
    rate: float
    tally: RowCounts
    summary: Any
    check: LayoutCheck

    @cached_property
    def design(self) -> Design:
        """The design that all the fits share, with the level fractions of all their rows."""
        designs = [fit.design for fit in self.fits if fit.design is not None]
        fractions = [
            [design.level_fractions.get(name, 0.0) for name in designs[0].level_fractions] for design in designs
        ]
        pooled_fractions = np.average(fractions, axis=0, weights=self.row_counts).tolist()
        return replace(designs[0], level_fractions=dict(zip(designs[0].level_fractions, pooled_fractions, strict=True)))

    @cached_property
    def row_counts(self) -> Array:
        """The `row_count` of each fit."""
        return np.array([fit.row_count for fit in self.fits], dtype=float)

    @cached_property
    def partition_weights(self) -> Array:
        """A weight for each fit, from its `row_count`. They sum to one."""
        return self.row_counts**self.rate / np.sum(self.row_counts**self.rate)

    @cached_property
    def weights(self) -> Array:
        """The weight of each entry of `local_estimates`. They sum to one over the first axis."""
        if self.fits[0].precision is None:
            return np.broadcast_to(self.partition_weights, self.local_estimates.T.shape).T
        precisions = np.array([fit.precision for fit in self.fits])
        return precisions / precisions.sum(axis=0)

    @cached_property
    def local_estimates(self) -> Array:
        """The estimates, with a first axis over the fits."""
        return np.array([fit.estimate for fit in self.fits])

    @cached_property
    def estimate(self) -> Array:
        """The weighted mean."""
        return _compute_weighted_mean(self.local_estimates, self.weights)

    @property
    def df(self) -> int:
        """The degrees of freedom of `compute_deviations`."""
        return len(self.fits) - 1

    def pool_variances(self) -> Array:
        """Return the variance of `estimate`, from the `variance` of each fit."""
        return np.sum([weight**2 * fit.variance for weight, fit in zip(self.weights, self.fits, strict=True)], axis=0)

    def estimate_bias(self) -> Array:
        """Return the bias of `estimate`, shrunk so that its square excludes the sampling noise of the local biases."""
        weights = self.partition_weights[[fit.bias is not None for fit in self.fits]]
        if weights.sum() < 0.49:
            raise DataError(
                f"{self.check.protocol} estimates the bias of its average from fits on halves of each partition, and "
                f"most partitions are too small for that. Use fewer partitions, or {self.check.alternative}."
            )
        biases = np.array([fit.bias for fit in self.fits if fit.bias is not None])
        weights = np.broadcast_to(weights / weights.sum(), biases.T.shape).T
        mean = _compute_weighted_mean(biases, weights)
        variance = np.sum(_scale_deviations(biases - mean, weights) ** 2, axis=0)
        return np.sign(mean) * np.sqrt(np.maximum(mean**2 - variance, 0))

    def compute_deviations(self) -> Array:
        """Return arrays whose products, summed over the first axis, are the mean squared error of `estimate`.

        There is one for each fit, from the variation between the fits, and a last one for the bias.
        """
        deviations = _scale_deviations(self.local_estimates - self.estimate, self.weights)
        return np.concatenate([deviations, [self.estimate_bias()]])

    def compute_std_errors(self) -> Array:
        """Return the root mean squared error of each entry of `estimate`, from `compute_deviations`."""
        return np.linalg.norm(self.compute_deviations(), axis=0)


def average_local_fits(
    dataset: Dataset,
    fit_partition: FitPartition,
    check: LayoutCheck,
    *,
    nan_policy: NanPolicy | None,
    broadcast: tuple[Any, ...] = (),
    extra_columns: Sequence[str | None] = (),
    rate: float = SQUARE_ROOT,
    align: AlignFits | None = None,
    needs_replicates: bool = False,
) -> Average:
    """Fit each partition on its complete rows and average the fits, in one round that also checks the layout.

    Parameters
    ----------
    dataset : Dataset
        Already regrouped, if a column defines the partitions.
    fit_partition : callable
        Called as ``fit_partition(table, *broadcast)`` on each partition that has complete rows. A `DataError` from
        it fails the average, with the partition's name.
    check : LayoutCheck
        Its columns and its class column are read.
    nan_policy : {"omit", "raise"} or None
        None if an earlier pass has enforced it.
    broadcast : tuple
    extra_columns : sequence of str or None
        Columns that are also read and required, but whose layout is not checked. None is skipped.
    rate : float
        `SQUARE_ROOT` or `CUBE_ROOT`.
    align : callable, optional
        Called as ``align(fits, summary)``, and returns the fits to average, over common coefficients. By default
        all fits must have the same design, or none.
    needs_replicates : bool
        Whether standard errors come from the variation between the fits, which needs at least two.

    Returns
    -------
    Average
    """
    if needs_replicates:
        require_replicates(dataset.partition_count)
    columns = [name for name in (*check.columns, check.by, *extra_columns) if name is not None]
    map_partition = partial(_fit_complete_rows, columns=columns, fit_partition=fit_partition)
    message: _Message = check.run_reduction(dataset, Reduction(columns, map_partition, broadcast=broadcast))
    if nan_policy is not None:
        message.tally.enforce(nan_policy)
    if message.failures:
        failure = message.failures[0]
        raise DataError(
            f"{check.protocol} needs a fit on every partition, and it failed on "
            f"{dataset.schema.describe_partition(failure.partition_index)}, which has {failure.row_count:,} rows. "
            f"{failure.reason} Or use fewer partitions, or {check.alternative}."
        )
    fits = message.fits
    if needs_replicates:
        require_replicates(len(fits))
    if align is None:
        require_same_design([fit.design for fit in fits], check.protocol)
    else:
        fits = align(fits, message.summary)
    return Average(fits=fits, rate=rate, tally=message.tally, summary=message.summary, check=check)


def require_replicates(fit_count: int) -> None:
    """Raise `DataError` if `fit_count` is too small to estimate the variance between the fits."""
    if fit_count < 2:
        raise DataError(
            "The intervals of an average come from the variation between partitions, and only one has rows. Split "
            "the rows with dask_distinf.deal(df, machines), or name a column of sites with machine=."
        )


def select_complete_rows(table: Table, columns: Sequence[str]) -> tuple[Table, RowCounts]:
    """Return the rows of `table` that have a value in all of `columns`, and their counts."""
    missing_masks = {name: mask for name in columns if (mask := table.get_missing_mask(name)).any()}
    if not missing_masks:
        return table, RowCounts(len(table))
    indices = np.flatnonzero(~np.logical_or.reduce(list(missing_masks.values())))
    missing_counts = {name: int(mask.sum()) for name, mask in missing_masks.items()}
    return table.take(indices), RowCounts(len(indices), len(table) - len(indices), missing_counts)


def describe_averaging(averaged_row_count: int, row_count: int, is_layout_checked: bool) -> list[str]:
    """Return report sentences on the assumption of an average, and on the rows of skipped partitions."""
    sentences = [f"The rows are partitioned at random, which was {'' if is_layout_checked else 'not '}checked."]
    if skipped_row_count := row_count - averaged_row_count:
        sentences.append(f"{skipped_row_count:,} rows were in partitions too small or too uniform for a local fit.")
    return sentences


class _Failure(NamedTuple):
    partition_index: int
    row_count: int
    reason: str


class _Message(NamedTuple):
    """What a partition sends. Messages are summed field by field."""

    tally: RowCounts
    fits: list[LocalFit]
    failures: list[_Failure]
    summary: Any = None


def _fit_complete_rows(table: Table, *broadcast: Any, columns: Sequence[str], fit_partition: FitPartition) -> _Message:
    table, tally = select_complete_rows(table, columns)
    if not tally.used:
        return _Message(tally, fits=[], failures=[])
    try:
        fit = fit_partition(table, *broadcast)
    except DataError as error:  # It is raised after the layout check, which may find the underlying cause.
        return _Message(tally, fits=[], failures=[_Failure(table.partition_index, tally.used, str(error))])
    fits = [replace(fit, summary=None, partition_index=table.partition_index)] if isinstance(fit, LocalFit) else []
    return _Message(tally, fits=fits, failures=[], summary=fit.summary)


def _compute_weighted_mean(values: Array, weights: Array) -> Array:
    """Average over the first axis. The mean of equal values is exact."""
    return values[0] + np.sum(weights * (values - values[0]), axis=0)


def _scale_deviations(deviations: Array, weights: Array) -> Array:
    return deviations * np.sqrt(weights / max(len(weights) - 1, 1))
