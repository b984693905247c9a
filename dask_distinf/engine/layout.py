"""The layout check: could the rows have been assigned to the partitions at random?

For each column, and for its square, a partition's mean is compared with the mean of all rows. The difference is scored
by the exponent of Bennett's inequality, which holds for sampling without replacement from any column of known range and
variance. So skewed columns, rare levels and tiny partitions cause no false alarms, as they do in an analysis of
variance. Ranges that do not overlap are scored too, which detects a sorted column however long its tail is.
The largest score detects one outlying partition, and the sum of the scores detects a small drift over many.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtrc

from dask_distinf.engine.dataset import Dataset
from dask_distinf.engine.reduction import Combine, Reduction
from dask_distinf.errors import LayoutError
from dask_distinf.summaries.alignment import merge_term_pair
from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.column_moments import ColumnMoments, shift_power_sums
from dask_distinf.summaries.column_pass import compute_higher_moments
from dask_distinf.summaries.table import Table
from dask_distinf.summaries.terms import Label, Term

FALSE_ALARM_RATE = 2e-4

_STACKED_FIELDS = ("bucket_counts", "bucket_means", "squares", "cubes", "fourths", "minima", "maxima")


class PartitionMoments(NamedTuple):
    """`moments` with higher powers and ranges, and the index of the partition of each of its groups."""

    partition_indices: Array
    moments: ColumnMoments


class _Evidence(NamedTuple):
    """For each of some terms: a bound on the p-value, the total score, and the partition that scores highest."""

    describe: Callable[[int], str]
    pvalues: Array
    total_scores: Array
    worst_partitions: Array


@dataclass(frozen=True)
class LayoutCheck:
    """A guard that refuses rows that are not partitioned at random.

    Parameters
    ----------
    protocol : str
        The method that needs random partitions, as the error names it; for example "method='average'".
    columns : sequence of str
        The columns that the protocol reads, including the target.
    alternative : str
        The option that works on any layout, which the error recommends.
    by : str, optional
        A class column. Partitions are compared within each class.
    allow_class_imbalance : bool
        Whether the class proportions may differ between partitions.
    enabled : bool
        If False, nothing is checked or sent.
    """

    protocol: str
    columns: Sequence[str]
    alternative: str = "method='global'"
    by: str | None = None
    allow_class_imbalance: bool = False
    enabled: bool = True

    def validate_dataset(self, dataset: Dataset) -> None:
        """Check the layout in a separate pass."""
        if self.enabled and dataset.partition_count > 1:
            self.run_reduction(dataset, Reduction([], lambda table: None))

    def run_reduction(self, dataset: Dataset, reduction: Reduction) -> Any:
        """Return ``dataset.run(reduction)``, and check the layout in the same pass, for six more numbers a term.

        `reduction` must have neither `decode` nor `shuffle`.
        """
        if not self.enabled or dataset.partition_count < 2:
            return dataset.run(reduction)
        assert reduction.decode is None
        assert reduction.shuffle is None
        partitions, result = dataset.run(
            Reduction(
                [*reduction.columns, *self.columns, *([] if self.by is None else [self.by])],
                partial(self._map_partition, reduction.map_partition),
                broadcast=reduction.broadcast,
                combine=partial(_combine_pairs, combine=reduction.combine),
            )
        )
        if partitions:
            self.validate_moments(_stack_partitions(partitions), dataset.schema.describe_partition)
        return result

    def _map_partition(
        self, map_partition: Callable[..., Any], table: Table, *broadcast: Any
    ) -> tuple[list[PartitionMoments], Any]:
        moments = compute_higher_moments(table, self.columns, self.by)
        result = map_partition(table, *broadcast)
        if moments is None:
            return [], result
        return [PartitionMoments(np.full(len(moments.labels), table.partition_index), moments)], result

    def validate_moments(self, cells: PartitionMoments, describe_partition: Callable[[int], str] = str) -> None:
        """Raise `LayoutError` if `cells`, one for each partition and class, differ too much for a random split."""
        evidence = list(self._iterate_evidence(cells))
        significance = FALSE_ALARM_RATE / sum(len(part.pvalues) for part in evidence)
        alarms = [
            (part.total_scores[j], i, int(j))
            for i, part in enumerate(evidence)
            for j in np.flatnonzero(part.pvalues < significance)
        ]
        if not alarms:
            return
        _, i, j = max(alarms)
        raise LayoutError(
            f"{self.protocol} needs rows that are split at random, and these are not: {evidence[i].describe(j)} "
            "differs between the partitions by more than chance allows, most of all on "
            f"{describe_partition(evidence[i].worst_partitions[j])}. Use {self.alternative}, whose result does not "
            "depend on the layout, or repartition the rows at random with dask_distinf.deal(df, machines)."
        )

    def _iterate_evidence(self, cells: PartitionMoments) -> Iterator[_Evidence]:
        moments = cells.moments
        classes = list(dict.fromkeys(moments.labels))
        for label in classes:
            indices = np.flatnonzero([cell_label == label for cell_label in moments.labels])
            yield from _compare_terms(
                PartitionMoments(cells.partition_indices[indices], _take_cells(moments, indices)),
                partial(self._describe_statistic, moments.terms, label),
            )
        if len(classes) > 1 and not self.allow_class_imbalance:
            partitions, rows = np.unique(cells.partition_indices, return_inverse=True)
            counts = np.zeros((len(partitions), len(classes)))
            counts[rows, [classes.index(label) for label in moments.labels]] = moments.sizes
            sizes = counts.sum(axis=1)
            proportions = counts.sum(axis=0) / counts.sum()
            scores = _score_means(
                sizes,
                counts / sizes[:, None] - proportions,
                variance=proportions * (1 - proportions),
                max_below=proportions,
                max_above=1 - proportions,
            )
            yield _combine_scores(
                lambda j: f"the proportion of {classes[j]!r} in column {self.by!r}", partitions, scores, len(sizes) - 1
            )

    def _describe_statistic(self, terms: Sequence[Term], label: Label | None, statistic: str, index: int) -> str:
        term = terms[index]
        condition = "" if self.by is None else f" where {self.by!r} is {label!r}"
        if term.level is not None:
            return f"the proportion of {term.level!r} in column {term.column!r}{condition}"
        return f"the {statistic} of column {term.name!r}{condition}"


def _combine_pairs(messages: Sequence[tuple[list[PartitionMoments], Any]], combine: Combine) -> tuple[Any, Any]:
    partition_lists, results = zip(*messages, strict=True)
    return [partition for partitions in partition_lists for partition in partitions], combine(results)


def _stack_partitions(partitions: Sequence[PartitionMoments]) -> PartitionMoments:
    """Concatenate the groups of `partitions`, without merging those that have the same label."""
    terms = reduce(merge_term_pair, [partition.moments.terms for partition in partitions])
    parts = [partition.moments.expand_terms(terms) for partition in partitions]
    arrays: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in _STACKED_FIELDS}
    moments = ColumnMoments(terms=terms, labels=tuple(label for part in parts for label in part.labels), **arrays)
    return PartitionMoments(np.concatenate([partition.partition_indices for partition in partitions]), moments)


def _take_cells(moments: ColumnMoments, indices: Array) -> ColumnMoments:
    arrays = {name: getattr(moments, name)[indices] for name in _STACKED_FIELDS}
    return replace(moments, labels=tuple(moments.labels[i] for i in indices), **arrays)


def _compare_terms(cells: PartitionMoments, describe: Callable[[str, int], str]) -> Iterator[_Evidence]:
    """Compare the partitions of one class in the mean, range and variance of each standardized term z."""
    partitions, moments = cells
    assert moments.minima is not None
    assert moments.maxima is not None
    sizes = moments.sizes
    fractions = sizes / sizes.sum()
    center = moments.means[0] + fractions @ (moments.means - moments.means[0])
    power_sums = [sizes[:, None], 0, moments.squares, moments.cubes, moments.fourths]
    _, sums, squares, _, fourths = shift_power_sums(power_sums, moments.means - center)
    std = np.sqrt(squares.sum(axis=0) / sizes.sum())
    std = np.where(std > 4 * np.finfo(float).eps * np.abs(center), std, np.inf)
    min_z = (moments.minima.min(axis=0) - center) / std
    max_z = (moments.maxima.max(axis=0) - center) / std

    scores = _score_means(sizes, sums / sizes[:, None] / std, variance=1.0, max_below=-min_z, max_above=max_z)
    yield _combine_scores(partial(describe, "mean"), partitions, scores, len(sizes) - 1)
    for lower, upper in [(moments.minima, moments.maxima), (-moments.maxima, -moments.minima)]:
        scores = _score_overlap(sizes, lower, upper)
        yield _combine_scores(partial(describe, "range"), partitions, scores, 2 * len(sizes))
    cell_mean_squares = squares / sizes[:, None] / std**2
    mean_square = fractions @ cell_mean_squares  # One, or zero for a constant.
    scores = _score_means(
        sizes,
        cell_mean_squares - mean_square,
        variance=fourths.sum(axis=0) / sizes.sum() / std**4 - mean_square,
        max_below=mean_square,
        max_above=np.maximum(min_z**2, max_z**2) - mean_square,
    )
    yield _combine_scores(partial(describe, "variance"), partitions, scores, len(sizes) - 1)


def _score_means(
    sizes: Array, deviations: Array, *, variance: Array | float, max_below: Array, max_above: Array
) -> Array:
    """Return twice Bennett's exponent for each partition's deviation from the overall mean.

    No row is more than `max_below` under that mean, or more than `max_above` over it.
    """
    variance = np.maximum(variance, 1e-6)
    bound = np.maximum(np.where(deviations > 0, max_above, max_below), 1e-3)
    ratio = np.abs(deviations) * bound / variance
    return 2 * sizes[:, None] * variance / bound**2 * ((1 + ratio) * np.log1p(ratio) - ratio)


def _score_overlap(sizes: Array, minima: Array, maxima: Array) -> Array:
    """Return -2 log of the probability that a partition's rows all lie below the partitions that are above it."""
    order = np.concatenate([minima, maxima]).argsort(axis=0, kind="stable")
    cumulative_sizes = np.empty(order.shape)
    np.put_along_axis(cumulative_sizes, order, np.concatenate([sizes, 0 * sizes])[order].cumsum(axis=0), axis=0)
    return -2 * sizes[:, None] * np.log(cumulative_sizes[len(sizes) :] / sizes.sum())


def _combine_scores(describe: Callable[[int], str], partitions: Array, scores: Array, df: int) -> _Evidence:
    """Combine the partitions' `scores`, whose sum is stochastically at most chi-squared on `df` degrees of freedom."""
    total_scores = scores.sum(axis=0)
    max_score_pvalues = 2 * len(scores) * np.exp(-scores.max(axis=0) / 2)
    total_score_pvalues = chdtrc(max(df, 1), total_scores.clip(0))
    return _Evidence(
        describe=describe,
        pvalues=2 * np.minimum(max_score_pvalues, total_score_pvalues),
        total_scores=total_scores,
        worst_partitions=partitions[scores.argmax(axis=0)],
    )
