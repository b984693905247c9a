"""The permutation test of two groups of clusters, for any number of features and down to one cluster in a group.

Each feature has a t statistic. The largest of them, and their sum of squares, are compared with their values when the
clusters are reassigned to the groups. No permutation p-value is below one over the number of assignments, which is
1/29 for 28 days against one. So if the observed assignment is the most extreme of all, the p-value is continued by
Student's t with Bonferroni's adjustment. That leaves the size exact at every level that the permutations can resolve.
"""

import math
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from dask_distinf.errors import DataError
from dask_distinf.means.clusters.sums import ClusterRows
from dask_distinf.means.counts import get_null_proportions, is_binary
from dask_distinf.means.hypothesis import ErrorVariances, MeanHypothesis, Significance, TestedTerms, TestResult
from dask_distinf.means.sample import Sample
from dask_distinf.means.table import FeatureTests, build_feature_table
from dask_distinf.numerics.tails import log_t_two_sided
from dask_distinf.summaries.blocks import Array

_MAX_SMALLER_GROUP = 100  # With more clusters in both groups, the sandwich covariance is accurate.
_MAX_ASSIGNMENTS = 2_000
_MIN_ASSIGNMENTS_FOR_SUM = 200  # With fewer, a second statistic would double the smallest p-value to over 0.01.
_MIN_CLUSTERS_FOR_SEPARATE_DF = 5
_CHUNK_TERMS = 32
_TIE_FACTOR = 1 - 1e-6


def can_permute(rows: ClusterRows) -> bool:
    """Return whether there are two groups that share no cluster, of which one has few."""
    is_member = rows.fractions > 0
    is_nested = is_member.shape[1] == 2 and not is_member.all(axis=1).any()
    return bool(is_nested and is_member.sum(axis=0).min() <= _MAX_SMALLER_GROUP)


@dataclass(frozen=True)
class _Clusters:
    """The clusters' weights, which sum to one, and their weighted deviations from the common mean under the null."""

    weights: Array
    sums: Array  # Of shape (clusters, terms).
    sampling_variances: Array  # The variance of each term's mean over all rows, if they were independent.

    def compute_differences(self, assignments: Array, terms: slice | Array) -> tuple[Array, Array]:
        """Return the differences of means and their variances, for each row of `assignments` and each of `terms`.

        The variance is the largest of the pooled one, the sum of the groups' own, and that of independent rows.
        """
        sums = self.sums[:, terms]
        parts = np.stack([sums, sums * self.weights[:, None], sums**2])
        member_totals = assignments @ parts
        differences = separate = squares = residual_load = mean_load = inverse_weight = np.zeros(())
        for sign, members, totals in [
            (1, assignments, member_totals),
            (-1, 1 - assignments, parts.sum(axis=1, keepdims=True) - member_totals),
        ]:
            weight = (members @ self.weights)[:, None]
            load = (members @ self.weights**2)[:, None]
            leverage = load / weight**2
            means = totals[0] / weight
            has_residuals = leverage < 1 - 1e-9
            group_squares = (totals[2] - means * (2 * totals[1] - means * load)).clip(0) * has_residuals
            differences = differences + sign * means
            separate = separate + group_squares / (weight**2 * np.where(has_residuals, 1 - leverage, 1))
            squares = squares + group_squares
            residual_load = residual_load + load * (1 - leverage)
            mean_load = mean_load + leverage
            inverse_weight = inverse_weight + 1 / weight
        variances = np.maximum(separate, squares * (mean_load / residual_load))
        return differences, np.maximum(variances, self.sampling_variances[terms] * inverse_weight)

    def compute_squared_t(self, assignments: Array, terms: slice | Array) -> Array:
        differences, variances = self.compute_differences(assignments, terms)
        squares = differences**2
        return squares / np.maximum(variances, np.maximum(1e-24 * squares, np.finfo(float).tiny))


def _build_clusters(sample: Sample, rows: ClusterRows) -> tuple[_Clusters, Array]:
    """Return the clusters in an order that depends only on their values, and the mask of the smaller group's."""
    differences = sample.differences
    moments = sample.moments
    group_weights = sample.weight_totals / sample.weight_totals.sum()
    weights = rows.fractions @ group_weights
    offsets = np.outer([-group_weights[1], group_weights[0]], differences.values)
    sums = np.einsum("g,cgj->cj", group_weights, rows.scores) + (rows.fractions * group_weights) @ offsets
    proportions = get_null_proportions(differences)
    numeric_variances = np.where(differences.constant_mask, 0, moments.within_squares / moments.sizes.sum())
    row_variances = np.where(is_binary(differences), proportions * (1 - proportions), numeric_variances)
    is_member = rows.fractions[:, np.count_nonzero(rows.fractions, axis=0).argmin()] > 0
    distances = sums**2 @ (1 / np.where(row_variances > 0, row_variances, np.inf))
    order = np.lexsort((weights.astype(np.float32), distances.astype(np.float32), is_member))
    return _Clusters(weights[order], sums[order], row_variances / moments.sizes.sum()), is_member[order]


def _make_assignments(is_member: Array, seed: int) -> Array:
    """Return the observed assignment, and then all others or a random sample of them, as rows of zeros and ones."""
    count = len(is_member)
    member_count = int(is_member.sum())
    if math.comb(count, member_count) <= _MAX_ASSIGNMENTS:
        members = np.array([*combinations(range(count), member_count)])
        others = np.zeros((len(members), count), dtype=bool)
        np.put_along_axis(others, members, True, axis=1)
    else:
        others = np.random.default_rng(seed).permuted(np.tile(is_member, (_MAX_ASSIGNMENTS - 1, 1)), axis=1)
    # The observed assignment's complement gives the same statistics, and must not count as a tie with it.
    others = others[(others != is_member).any(axis=1) & (others == is_member).any(axis=1)]
    if 2 * member_count == count and math.comb(count, member_count) <= _MAX_ASSIGNMENTS:
        others = others[others[:, 0]]
    return np.vstack([is_member, others]).astype(float)


def _count_at_least(values: Array, thresholds: Array) -> Array:
    return len(values) - np.sort(values).searchsorted(thresholds * _TIE_FACTOR)


def _compute_df(weights: Array) -> float:
    """Return the degrees of freedom of a variance that is estimated from clusters of `weights`, before centering."""
    return np.sum(weights**2) ** 2 / np.sum(weights**4)


def run_permutation_test(
    hypothesis: MeanHypothesis, sample: Sample, rows: ClusterRows, tested: TestedTerms
) -> TestResult:
    """Run the test. The table's `p_adjusted` compares each feature with the permuted maxima (Westfall and Young)."""
    if len(rows.fractions) < 3:
        raise DataError(
            f"Each group is one cluster of {hypothesis.cluster!r}, so the variation between clusters is unknown. "
            "A clustered test needs at least 3 clusters. If the rows are independent, pass cluster=None (in a job, "
            "the option `cluster: null`)."
        )
    clusters, is_member = _build_clusters(sample, rows)
    assignments = _make_assignments(is_member, hypothesis.seed)
    maxima = np.zeros(len(assignments))
    totals = np.zeros(len(assignments))
    for start in range(0, len(tested.indices), _CHUNK_TERMS):
        squared_t = clusters.compute_squared_t(assignments, tested.indices[start : start + _CHUNK_TERMS])
        maxima = np.maximum(maxima, squared_t.max(axis=1))
        totals += squared_t.sum(axis=1)
    ranks = _count_at_least(maxima, maxima)
    if len(assignments) >= _MIN_ASSIGNMENTS_FOR_SUM:
        ranks = np.minimum(ranks, _count_at_least(totals, totals))
    log_pvalue = math.log(np.mean(ranks <= ranks[0]))

    observed = clusters.compute_squared_t(assignments[:1], slice(None))[0]
    observed[sample.differences.values == 0] = 0
    statistics = np.copysign(np.sqrt(observed), sample.differences.values)
    pooled_df = max(_compute_df(clusters.weights) - 2, 1)
    tail_log_pvalues = log_t_two_sided(statistics, np.full(len(observed), pooled_df))
    exceedances = 1 + _count_at_least(maxima[1:], observed)
    adjusted = np.log(exceedances / len(assignments))
    bonferroni = tail_log_pvalues + math.log(max(len(tested.indices), 1))
    adjusted = np.where(exceedances == 1, np.minimum(adjusted, bonferroni), adjusted)
    notes = []
    if adjusted.min() < -math.log(len(assignments)):
        log_pvalue = min(log_pvalue, float(adjusted.min()))
        notes.append(
            f"The observed groups differ the most of {len(assignments):,} assignments of the clusters. P-values under "
            f"1/{len(assignments):,} assume that the clusters' means are normal."
        )

    df = pooled_df
    if is_member.sum() >= _MIN_CLUSTERS_FOR_SEPARATE_DF:
        fractions = [clusters.weights[mask] / clusters.weights[mask].sum() for mask in (is_member, ~is_member)]
        df = max(_compute_df(np.concatenate(fractions)) - 2, 1)
    errors = ErrorVariances(
        clusters.compute_differences(assignments[:1], slice(None))[1][0], np.full(len(observed), df)
    )
    log_pvalues = log_t_two_sided(statistics, errors.df)
    tests = FeatureTests(
        errors=errors,
        variance_slopes=np.zeros(len(observed)),
        statistics=statistics,
        log_pvalues=log_pvalues,
        conservative_log_pvalues=log_pvalues,
        proportion_indices=tested.indices[:0],
    )
    table = build_feature_table(sample.differences, tests, hypothesis.confidence_level)
    return TestResult(
        "permutation",
        Significance(float(np.sqrt(maxima[0])), log_pvalue),
        sample.moments,
        tested.exclusions,
        notes=tuple(notes),
        errors=errors,
        table=table.assign(p_adjusted=np.exp(adjusted)),
    )
