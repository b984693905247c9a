"""The pass that sums each cluster's deviations from the group means, and the sandwich covariance from those sums."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dask_distinf.engine.cluster_sums import sum_by_cluster
from dask_distinf.engine.dataset import Dataset
from dask_distinf.errors import DataError
from dask_distinf.means.hypothesis import CONTRASTS, ErrorVariances, MeanHypothesis
from dask_distinf.means.sample import Sample
from dask_distinf.models.covariance import finalize_cluster_scores, sum_cluster_scores
from dask_distinf.models.covariance.records import SandwichSums
from dask_distinf.numerics.influence import compute_inflation
from dask_distinf.summaries.blocks import Array, RowBlocks
from dask_distinf.summaries.classes import split_by_class, to_matrix
from dask_distinf.summaries.moments_request import get_row_weights
from dask_distinf.summaries.table import Table
from dask_distinf.summaries.terms import Label, Term

MAX_COLLECTED_CLUSTERS = 1_000
MAX_COVARIANCE_TERMS = 2_000


class ClusterRows(NamedTuple):
    """For each cluster and group: its weighted deviations and its weight, both over the group's total weight."""

    scores: Array  # Of shape (clusters, groups, terms).
    fractions: Array  # Of shape (clusters, groups).

    def sum_sandwich(self, terms: slice = slice(None)) -> SandwichSums:
        """Return the sums for the CR2 covariance of `terms`. A cluster's leverage is its fraction of the group."""
        fractions = self.fractions[..., None]
        scores = self.scores[..., terms] * CONTRASTS[self.fractions.shape[1]][:, None]
        return sum_cluster_scores(scores, variances=fractions**2, leverage=fractions)

    def sum_cubes(self) -> Array:
        """Return the sum of the cubes of the clusters' leverage-corrected scores."""
        factors = CONTRASTS[self.fractions.shape[1]] * np.sqrt(compute_inflation(self.fractions))
        scores = np.einsum("cg,cgj->cj", factors, self.scores)
        with np.errstate(over="ignore", invalid="ignore"):
            return np.einsum("cj,cj,cj->j", scores, scores, scores)


class ClusterSums(NamedTuple):
    """The additive summary of some clusters."""

    cluster_count: int
    sandwich: SandwichSums | None  # None if the covariance matrix would be too large.
    cubes: Array
    parts: list[ClusterRows]  # Empty for a shuffle bucket of many clusters.

    def collect_rows(self) -> ClusterRows | None:
        """Return every cluster's sums, or None if there are too many. The partitioning does not affect which."""
        if self.sandwich is not None and self.cluster_count > MAX_COLLECTED_CLUSTERS:
            return None
        return ClusterRows(*map(np.concatenate, zip(*self.parts, strict=True)))


class ClusterErrors(NamedTuple):
    """The cluster-robust errors of the estimates, and their skewness."""

    errors: ErrorVariances
    skewness: Array


class _Block(NamedTuple):
    """Some columns, whose complete rows are summed separately from those of other columns."""

    columns: tuple[str, ...]
    terms: tuple[Term, ...]
    labels: tuple[Label | None, ...]
    weight_totals: Array


def compute_cluster_sums(
    dataset: Dataset, hypotheses: Sequence[MeanHypothesis], samples: Sequence[Sample]
) -> tuple[ClusterSums, ...]:
    """Return the sums of each hypothesis, over its own complete rows, from one shuffled pass."""
    blocks = [
        _Block(hypothesis.input_columns, sample.moments.terms, sample.moments.labels, sample.weight_totals)
        for hypothesis, sample in zip(hypotheses, samples, strict=True)
    ]
    assert hypotheses[0].cluster is not None
    _, sums = sum_by_cluster(
        dataset,
        [name for block in blocks for name in block.columns],
        hypotheses[0].cluster,
        partial(_iterate_scores, hypotheses[0], blocks),
        [sample.moments.means for sample in samples],
        finalize=partial(_reduce_clusters, term_counts=[len(block.terms) for block in blocks]),
    )
    return sums


def _iterate_scores(
    hypothesis: MeanHypothesis, blocks: Sequence[_Block], table: Table, means: Sequence[Array]
) -> Iterator[tuple[Array, Array]]:
    """Yield rows' indices, and for each group and block their weighted deviations followed by their weight."""
    labels = blocks[0].labels
    edges = np.cumsum([0, *(len(block.terms) + 1 for block in blocks)])
    for label, part in split_by_class(table, hypothesis.by):
        if label not in labels:
            continue
        group = labels.index(label)
        weights = np.ones(len(part)) if hypothesis.weights is None else get_row_weights(part, hypothesis.weights)
        indices = table.positions.searchsorted(part.positions)
        for block, block_means, start, stop in zip(blocks, means, edges, edges[1:], strict=False):
            for rows in RowBlocks(part, block.terms, block.columns, block_means[group]):
                fractions = weights[rows.indices].astype(float) / block.weight_totals[group]
                values = np.zeros((len(rows), len(labels), edges[-1]))
                np.multiply(to_matrix(rows), fractions[:, None], out=values[:, group, start : stop - 1])
                values[:, group, stop - 1] = fractions
                yield indices[rows.indices], values.reshape(len(rows), -1)


def _reduce_clusters(values: Array, term_counts: Sequence[int]) -> tuple[ClusterSums, ...]:
    widths = np.add(term_counts, 1)
    sums = []
    for block in np.split(values.reshape(len(values), -1, widths.sum()), widths.cumsum()[:-1], axis=2):
        nonempty = block[block[..., -1].any(axis=1)]
        rows = ClusterRows(scores=nonempty[..., :-1], fractions=nonempty[..., -1])
        is_wide = rows.scores.shape[2] > MAX_COVARIANCE_TERMS
        parts = [rows] if is_wide or len(nonempty) <= MAX_COLLECTED_CLUSTERS else []
        sums.append(ClusterSums(len(nonempty), None if is_wide else rows.sum_sandwich(), rows.sum_cubes(), parts))
    return tuple(sums)


def estimate_cluster_errors(sums: ClusterSums, cluster: str | None) -> ClusterErrors:
    """Return the CR2 errors with the degrees of freedom of Bell and McCaffrey."""
    if sums.sandwich is None:
        rows = sums.collect_rows()
        assert rows is not None
        chunks = [rows.sum_sandwich(slice(start, start + 256)) for start in range(0, rows.scores.shape[2], 256)]
    else:
        chunks = [sums.sandwich]
    dfs = np.concatenate([finalize_cluster_scores(chunk).df for chunk in chunks])
    if not dfs.all():
        raise DataError(
            f"Nearly all rows of a group have one value of cluster={cluster!r}. Its standard error needs many clusters."
        )
    variances = np.concatenate([chunk.squares for chunk in chunks])
    count = sums.cluster_count
    safe_variances = np.where(variances > 0, variances, np.inf)
    skewness = np.nan_to_num(sums.cubes / safe_variances / np.sqrt(safe_variances), posinf=0, neginf=0)
    small_sample_factor = (count - 1) / (count - 2) if count > 2 else 0
    return ClusterErrors(ErrorVariances(variances, dfs), skewness * small_sample_factor)
