"""Tests for budgets too small for an exact summary. None needs a layout check or a known covariance."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dask_distinf.engine.dataset import Dataset
from dask_distinf.engine.reduction import Reduction
from dask_distinf.means.budget.pilot import PilotTest
from dask_distinf.means.budget.quantization import compute_coarse_scales, compute_quantized_moments, guess_group_means
from dask_distinf.means.budget.row_counts import PartitionCounts
from dask_distinf.means.hypothesis import CONTRASTS, MeanHypothesis, TestResult
from dask_distinf.means.null_means import compute_null_group_means
from dask_distinf.means.procedures.traces import compute_bounded_tail, sum_local_traces
from dask_distinf.means.table import compute_welch_errors
from dask_distinf.summaries.blocks import Array

_TRACE_BYTES = 16  # Four float32 for each group.
_MIN_SUM_BITS = 3  # With fewer bits a column, quantized sums have less power than signs.
_MIN_TABLE_BITS = 6  # With this many, variances are sent too, and the result has a row for each feature.


def run_quantized_test(dataset: Dataset, hypothesis: MeanHypothesis, partitions: PartitionCounts) -> TestResult:
    """Run the most powerful of "sums", "signs" and "scalar" that fits the budget."""
    null = hypothesis.get_null_means(partitions.coordinator_moments.terms)
    column_bits = 8 * (dataset.byte_limit.remaining_bytes / len(partitions.labels) - _TRACE_BYTES - 2) / len(null)
    counts = partitions.counts
    has_traces = (2 * (counts * (counts > 2)).sum(axis=0) >= counts.sum(axis=0)).all()
    if column_bits >= _MIN_SUM_BITS and has_traces:
        result = _run_sums_test(dataset, hypothesis, partitions, null, sends_stds=column_bits >= _MIN_TABLE_BITS)
    else:
        result = PilotTest.from_budget(dataset, hypothesis, partitions, null).run(dataset)
    return replace(result, tally=partitions.tally, groups=partitions.labels)


def _sum_float32_traces(*arguments: Any) -> Array:
    return sum_local_traces(*arguments).astype(np.float32)


def _run_sums_test(
    dataset: Dataset, hypothesis: MeanHypothesis, partitions: PartitionCounts, null: Array, sends_stds: bool
) -> TestResult:
    """Run the "traces" test on dithered means, whose added variance is known."""
    local = partitions.coordinator_moments
    labels = partitions.labels
    moments, noise = compute_quantized_moments(
        dataset,
        hypothesis,
        partitions,
        centers=guess_group_means(local, labels, null),
        byte_budget=dataset.byte_limit.remaining_bytes - len(labels) * _TRACE_BYTES,
        sends_stds=sends_stds,
    )
    sizes = moments.sizes
    scales = compute_coarse_scales(local, null, is_one_sample=len(labels) == 1)
    centers = compute_null_group_means(moments.means, sizes, null)
    offset = 0.0
    if len(labels) == 2:  # What centering takes from an inner product, less what the center's quantization adds.
        offset = (local.variances.mean(axis=0) - sizes**2 @ noise / sizes.sum()) @ scales**2 / sizes.sum()
    map_partition = partial(_sum_float32_traces, hypothesis, local.terms, labels)
    traces = dataset.run(
        Reduction(hypothesis.input_columns, map_partition, broadcast=(centers, scales, offset), decode=np.float64)
    )
    within_squares = traces[:, 0] - sizes * (((moments.means - centers) ** 2 - noise) @ scales**2)
    difference = (CONTRASTS[len(labels)] @ moments.means - null) * scales
    scaled_noise = noise.sum(axis=0) * scales**2
    centered = difference @ difference - scaled_noise.sum() - np.sum(within_squares / (sizes * (sizes - 1)))
    significance = compute_bounded_tail("sums", centered, sizes, traces, scaled_noise)
    if not sends_stds:
        return TestResult("sums", significance)
    errors = compute_welch_errors(moments)
    errors = errors._replace(variances=errors.variances + noise.sum(axis=0))
    return TestResult("sums", significance, moments, errors=errors)
