"""The pass that gives each group's means and cross-products, with either type of weights.

With sampling weights w, the covariance of a group's mean is the sandwich sum(w^2 d d') / sum(w)^2, for the deviations d
from that mean. It is expressed as the moments of an unweighted sample of Kish's effective size sum(w)^2 / sum(w^2),
so every test of moments applies unchanged, and equal weights give the unweighted result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dask_distinf.engine.dataset import Dataset
from dask_distinf.engine.reduction import Reduction
from dask_distinf.means.hypothesis import MeanDifferences, MeanHypothesis
from dask_distinf.summaries.blocks import Array, RowBlocks
from dask_distinf.summaries.classes import to_matrix
from dask_distinf.summaries.column_moments import ColumnMoments, shift_power_sums
from dask_distinf.summaries.moments import Moments
from dask_distinf.summaries.moments_request import MomentsRequest, compute_table_moments, get_row_weights
from dask_distinf.summaries.table import Table
from dask_distinf.summaries.terms import get_indices


@dataclass(frozen=True)
class Sample:
    """The groups' `differences` from the null, their centered cross-products, and the sums of their weights."""

    differences: MeanDifferences
    scatters: Array
    weight_totals: Array

    @classmethod
    def from_moments(cls, moments: Moments, null: Array) -> Sample:
        column_moments = ColumnMoments.from_moments(moments)
        differences = MeanDifferences.from_moments(column_moments, null)
        return cls(differences, moments.scatters[moments.weights > 0], column_moments.sizes)

    @property
    def moments(self) -> ColumnMoments:
        return self.differences.moments

    def take_scatters(self, indices: Array) -> Array:
        """Return each group's cross-products of the terms at the increasing `indices`."""
        if len(indices) == len(self.moments.terms):
            return self.scatters
        return self.scatters.take(indices, axis=1).take(indices, axis=2)


class SampleSums(NamedTuple):
    """The mergeable sums from which a `Sample` is built."""

    moments: Moments
    squared_weight_moments: Moments | None = None  # For sampling weights.
    third_moments: ColumnMoments | None = None  # Of one sample; weighted by the cubes of sampling weights.

    def to_sample(self, hypothesis: MeanHypothesis) -> Sample:
        """Return the sample, after `hypothesis.validate_groups`."""
        moments = ColumnMoments.from_moments(self.moments)
        scatters = self.moments.scatters[self.moments.weights > 0]
        weight_totals = moments.sizes
        scales = np.ones(len(weight_totals))
        if (squared := self.squared_weight_moments) is not None and moments.labels:
            cells = np.flatnonzero(self.moments.weights)
            scales = weight_totals / squared.weights[cells]  # The effective size over the sum of the weights.
            squared = squared.take(moments.terms)
            offsets = squared.means[cells] - moments.means
            offset_products = squared.weights[cells, None, None] * offsets[:, None] * offsets[:, :, None]
            scatters = (squared.scatters[cells] + offset_products) * scales[:, None, None] ** 2
            squares = scatters.diagonal(axis1=1, axis2=2).clip(0)
            moments = replace(moments, bucket_counts=(weight_totals * scales)[:, None], squares=squares)
        hypothesis.validate_groups(moments.tally, moments.labels, moments.sizes)
        if squared is None:
            self.moments.require_integer_weights()
        if (third := self.third_moments) is not None:
            indices = get_indices(moments.terms, third.terms)
            assert third.cubes is not None
            cubes = third.cubes[:, indices]
            if squared is not None:
                power_sums = [third.sizes[:, None], 0, third.squares[:, indices], cubes]
                cubes = shift_power_sums(power_sums, third.means[:, indices] - moments.means)[3] * scales**3
            moments = replace(moments, cubes=cubes)
        return Sample(hypothesis.compute_differences(moments), scatters, weight_totals)


def compute_sample_sums(dataset: Dataset, hypothesis: MeanHypothesis, *, with_cubes: bool = False) -> SampleSums:
    """Return the sums from one pass. Only one sample of rows can have cubes."""
    with_cubes = with_cubes and hypothesis.by is None
    if not dataset.has_rows or not (with_cubes or _has_sampling_weights(hypothesis)):
        return SampleSums(dataset.compute_moments(_make_request(hypothesis)))
    map_partition = partial(_sum_partition, hypothesis=hypothesis, with_cubes=with_cubes)
    return dataset.run(Reduction(hypothesis.input_columns, map_partition, is_row_additive=True))


def compute_block_sums(
    dataset: Dataset, hypotheses: Sequence[MeanHypothesis], *, with_cubes: bool
) -> tuple[SampleSums, ...]:
    """Return the sums of each of `hypotheses`, over its own complete rows, from one pass."""
    columns = [name for hypothesis in hypotheses for name in hypothesis.input_columns]
    map_partition = partial(_sum_blocks, hypotheses=hypotheses, with_cubes=with_cubes and hypotheses[0].by is None)
    return dataset.run(Reduction(columns, map_partition, is_row_additive=True))


def _has_sampling_weights(hypothesis: MeanHypothesis) -> bool:
    return hypothesis.weights is not None and hypothesis.weight_type == "sampling"


def _make_request(hypothesis: MeanHypothesis) -> MomentsRequest:
    return MomentsRequest(
        hypothesis.columns,
        by=() if hypothesis.by is None else (hypothesis.by,),
        weights=hypothesis.weights,
        required_columns=() if hypothesis.cluster is None else (hypothesis.cluster,),
    )


def _sum_blocks(table: Table, hypotheses: Sequence[MeanHypothesis], with_cubes: bool) -> tuple[SampleSums, ...]:
    return tuple(_sum_partition(table, hypothesis, with_cubes) for hypothesis in hypotheses)


def _sum_partition(table: Table, hypothesis: MeanHypothesis, with_cubes: bool) -> SampleSums:
    request = _make_request(hypothesis)
    moments = compute_table_moments(table, request)
    squared_weight_moments = None
    weights = np.ones(len(table))
    if hypothesis.weights is not None:
        weights = get_row_weights(table, hypothesis.weights).astype(float)
        if hypothesis.weight_type == "sampling":
            squared_weight_table = table.with_columns({hypothesis.weights: weights**2})
            squared_weight_moments = compute_table_moments(squared_weight_table, request)
            weights = weights**3
    third_moments = _compute_third_moments(table, request, moments, weights) if with_cubes else None
    return SampleSums(moments, squared_weight_moments, third_moments)


def _compute_third_moments(table: Table, request: MomentsRequest, moments: Moments, weights: Array) -> ColumnMoments:
    """Return the moments under `weights`, with cubes, of the ungrouped rows that `moments` summarizes."""
    diagonal = ColumnMoments.from_moments(moments)
    if not diagonal.labels:
        return diagonal
    total_weight = 0.0
    sums = np.zeros((3, 1, len(diagonal.terms)))
    for block in RowBlocks(table, diagonal.terms, request.non_null_columns, diagonal.mean):
        values = to_matrix(block)
        block_weights = weights[block.indices]
        total_weight += block_weights.sum()
        with np.errstate(over="ignore", invalid="ignore"):
            squares = values * values
            sums[:, 0] += block_weights @ values, block_weights @ squares, block_weights @ (squares * values)
    offsets = sums[0] / total_weight
    _, _, squares, cubes = shift_power_sums([total_weight, *sums], -offsets)
    return replace(
        diagonal,
        bucket_counts=np.array([[total_weight]]),
        bucket_means=(diagonal.means + offsets)[:, None],
        squares=squares.clip(0),
        cubes=cubes,
    )
