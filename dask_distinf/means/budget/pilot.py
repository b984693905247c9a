"""The tests for the smallest budgets, "signs" and "scalar": a t test along a direction that other rows chose."""

from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from dask_distinf.engine.dataset import Dataset
from dask_distinf.engine.reduction import Reduction
from dask_distinf.means.budget.quantization import (
    MeansAndStds,
    QuantizedMoments,
    QuantizedRound,
    compute_coarse_scales,
    guess_group_means,
)
from dask_distinf.means.budget.row_counts import PackedMessage, PartitionCounts, decode_message
from dask_distinf.means.hypothesis import CONTRASTS, MeanHypothesis, Significance, TestResult
from dask_distinf.means.null_means import compute_null_group_means
from dask_distinf.numerics.tails import log_t_two_sided
from dask_distinf.summaries.blocks import Array, RowBlocks
from dask_distinf.summaries.classes import split_by_class
from dask_distinf.summaries.column_moments import ColumnMoments
from dask_distinf.summaries.column_pass import compute_column_moments
from dask_distinf.summaries.table import Table

_SCALAR_BYTES = 5
_COORDINATOR_FRACTIONS = (0.5, 0.65, 0.8, 0.9)
_OTHER_FRACTIONS = (0, 0.25, 0.4, 0.5)


@dataclass(frozen=True)
class PilotTest:
    """The pilot rows of each partition choose a direction, and its other rows test the mean along it.

    The direction comes from the coordinator's pilot rows, and from the signs of `projection_count` shared random
    projections of the other partitions'. It is independent of the test rows, so the t test is valid for any direction.
    """

    hypothesis: MeanHypothesis
    partitions: PartitionCounts
    null: Array
    projection_count: int
    pilot_counts: Array  # Of shape (partitions, groups).

    @classmethod
    def from_budget(
        cls, dataset: Dataset, hypothesis: MeanHypothesis, partitions: PartitionCounts, null: Array
    ) -> PilotTest:
        """Return the test whose pilot sizes give the most power if the columns are uncorrelated."""
        counts = partitions.counts
        dataset.byte_limit.require_bytes(QuantizedRound.count_min_bytes(1, counts.shape[1]), "the smallest test")
        sign_bits = 8 * (dataset.byte_limit.remaining_bytes - counts.shape[1] * _SCALAR_BYTES)
        projection_count = int(np.clip(sign_bits, 0, 3 * len(null)))
        ratio = projection_count / len(null)
        sign_efficiency = 2 / np.pi * ratio if ratio < 1 else ratio / (ratio + np.pi / 2 - 1)
        is_coordinator = np.arange(len(counts))[:, None] == partitions.coordinator
        max_counts = np.where(is_coordinator, (counts - 2).clip(0), counts)

        def estimate_power(pilot_counts: Array) -> float:
            variance = np.sum((counts / counts.sum(axis=0)) ** 2 / np.maximum(counts - pilot_counts, 1))
            return (np.sum(pilot_counts * np.where(is_coordinator, 1, sign_efficiency)) + 1e-9) / variance

        candidates = (
            np.minimum(np.floor(counts * np.where(is_coordinator, coordinator_fraction, other_fraction)), max_counts)
            for coordinator_fraction, other_fraction in product(_COORDINATOR_FRACTIONS, _OTHER_FRACTIONS)
        )
        best = max(candidates, key=estimate_power)
        return cls(hypothesis, partitions, null, projection_count if best[~is_coordinator[:, 0]].any() else 0, best)

    def run(self, dataset: Dataset) -> TestResult:
        counts = self.partitions.counts
        centers, direction = self._choose_direction(dataset)
        is_two_sided = not direction.any()
        if is_two_sided:
            scales = compute_coarse_scales(self.partitions.coordinator_moments, self.null, is_one_sample=False)
            direction = scales / np.sqrt(len(self.null))
        quantized_round = QuantizedRound(
            counts=counts - self.pilot_counts,
            coordinator=self.partitions.coordinator,
            width=1,
            byte_budget=min(dataset.byte_limit.remaining_bytes, 2 * _SCALAR_BYTES * counts.shape[1]),
            seed=self.hypothesis.seed,
        )
        columns = self.hypothesis.input_columns
        groups = quantized_round.run(dataset, columns, self._project_test_rows, _to_record, centers, direction)
        statistic, df = _compute_t_statistic(groups, counts)
        log_pvalue = float(log_t_two_sided(np.array([statistic]), np.array([df]))[0])
        if not is_two_sided:  # The direction estimates the difference, so only the upper tail counts.
            log_pvalue = log_pvalue - np.log(2) if statistic > 0 else np.log1p(-np.exp(log_pvalue) / 2)
        method = "signs" if self.projection_count else "scalar"
        return TestResult(method, Significance(statistic, log_pvalue, df=(float(df),)))

    def _take_rows(self, table: Table, *, is_pilot: bool) -> Table:
        """Return a partition's pilot rows or its test rows, which split each group's complete rows at random."""
        rng = np.random.default_rng([self.hypothesis.seed, table.partition_index, 1])
        selected = [np.zeros(0, dtype=np.intp)]
        is_complete = ~np.logical_or.reduce([table.get_missing_mask(name) for name in self.hypothesis.input_columns])
        labels = self.partitions.labels
        for label, part in split_by_class(table.take(np.flatnonzero(is_complete)), self.hypothesis.by):
            indices = rng.permutation(table.positions.searchsorted(part.positions))
            count = int(self.pilot_counts[table.partition_index, labels.index(label)])
            selected.append(indices[:count] if is_pilot else indices[count:])
        return table.take(np.sort(np.concatenate(selected)))

    def _compute_pilot_moments(self, table: Table) -> ColumnMoments:
        rows = self._take_rows(table, is_pilot=True)
        return compute_column_moments(rows, self.hypothesis.columns, self.hypothesis.by)

    def _compute_coordinator_moments(self, table: Table) -> ColumnMoments | None:
        return self._compute_pilot_moments(table) if table.partition_index == self.partitions.coordinator else None

    def _draw_rotations(self) -> tuple[Array, Array]:
        """Return random signs for some cosine transforms, and the indices of the outputs that are the projections."""
        rng = np.random.default_rng(self.hypothesis.seed)
        p = len(self.null)
        rotation_count = -(-self.projection_count // p)
        outputs = np.concatenate([rotation * p + rng.permutation(p) for rotation in range(rotation_count)])
        return rng.choice([-1.0, 1.0], (rotation_count, p)), outputs[: self.projection_count]

    def _compute_difference(self, moments: ColumnMoments, centers: Array) -> Array:
        groups = [self.partitions.labels.index(label) for label in moments.labels]
        return CONTRASTS[len(centers)][groups] @ (moments.means - centers[groups])

    def _encode_signs(self, table: Table, centers: Array, scales: Array) -> PackedMessage | None:
        partition = table.partition_index
        if partition == self.partitions.coordinator or not self.pilot_counts[partition].any():
            return None
        from scipy.fft import dct  # Slow to import.

        flips, outputs = self._draw_rotations()
        difference = self._compute_difference(self._compute_pilot_moments(table), centers)
        projections = dct(flips * difference * scales, norm="ortho").ravel()[outputs]
        return PackedMessage(np.packbits(projections > 0).tobytes(), partial(self._decode_signs, partition))

    def _decode_signs(self, partition: int, payload: bytes) -> Array:
        signs = 2.0 * np.unpackbits(np.frombuffer(payload, dtype=np.uint8), count=self.projection_count) - 1
        return signs * np.sqrt(2 / np.pi * self._compute_information(partition))

    def _compute_information(self, partition: int) -> float:
        """Return the effective number of rows with which a partition's pilot estimates the overall difference."""
        counts = self.pilot_counts[partition]
        totals = self.pilot_counts.sum(axis=0)
        return float(1 / (1 / counts).sum() if counts.all() else counts @ (1 - totals / totals.sum()) ** 2)

    def _project_test_rows(self, table: Table, centers: Array, direction: Array) -> MeansAndStds:
        measured = []
        terms = self.partitions.coordinator_moments.terms
        for label, part in split_by_class(self._take_rows(table, is_pilot=False), self.hypothesis.by):
            rows = RowBlocks(part, terms, center=centers[self.partitions.labels.index(label)])
            values = np.concatenate([block.dot(direction) for block in rows])
            measured.append((values.mean(keepdims=True), values.std(keepdims=True)))
        return measured

    def _choose_direction(self, dataset: Dataset) -> tuple[Array, Array]:
        """Return the groups' centers under the null, and the direction, which is zero if there are no pilot rows."""
        labels = self.partitions.labels
        coordinator = self.partitions.coordinator
        columns = self.hypothesis.input_columns
        pilot = dataset.run(Reduction(columns, self._compute_coordinator_moments, is_counted=False))
        if not pilot.labels:
            means = guess_group_means(self.partitions.coordinator_moments, labels, self.null)
            return compute_null_group_means(means, np.ones(len(labels)), self.null), np.zeros_like(self.null)
        means = guess_group_means(pilot, labels, self.null)
        centers = compute_null_group_means(means, np.maximum(self.pilot_counts[coordinator], 1), self.null)
        scales = compute_coarse_scales(pilot, self.null, is_one_sample=len(labels) == 1)
        information = self._compute_information(coordinator) * (pilot.labels == labels)
        direction = self._compute_difference(pilot, centers) * scales * information
        if self.projection_count:
            from scipy.fft import idct

            flips, outputs = self._draw_rotations()
            reduction = Reduction(columns, self._encode_signs, broadcast=(centers, scales), decode=decode_message)
            sign_sums = np.zeros(flips.size)
            sign_sums[outputs] = dataset.run(reduction)
            redundancy = 1 + 2 / np.pi * (max(self.projection_count / len(self.null), 1) - 1)
            direction += (idct(sign_sums.reshape(flips.shape), norm="ortho") * flips).sum(axis=0) / redundancy
        return centers, direction * scales / (np.linalg.norm(direction) or 1)


def _compute_t_statistic(groups: list[list[list[float]]], counts: Array) -> tuple[float, float]:
    """Return t and Satterthwaite's degrees of freedom. Each partition's test rows have the weight of all its rows."""
    difference = variance = variance_of_variance = 0.0
    for sign, records, group_counts in zip(CONTRASTS[len(groups)], groups, counts.T, strict=True):
        partitions, sizes, means, mean_noise, variances, variance_noise = np.array(records).T
        fractions = group_counts[partitions.astype(int)] / group_counts.sum()
        mean_squares = (variances + (means - fractions @ means) ** 2).clip(0) * sizes.sum() / max(sizes.sum() - 1, 1)
        loads = fractions**2 / sizes
        difference += sign * fractions @ means
        variance += loads @ mean_squares + fractions**2 @ mean_noise + np.sqrt(loads**2 @ variance_noise)
        variance_of_variance += np.sum((loads * mean_squares) ** 2 / sizes)
    if not variance:
        return (np.copysign(np.inf, difference) if difference else 0.0), np.inf
    df = max(variance**2 / variance_of_variance - len(groups), 1) if variance_of_variance else np.inf
    return difference / np.sqrt(variance), df


def _to_record(moments: QuantizedMoments) -> list[list[float]]:
    vectors = [moments.mean, moments.mean_noise, moments.variance, moments.variance_noise]
    return [[moments.partition, moments.size, *(float(vector[0]) for vector in vectors)]]
