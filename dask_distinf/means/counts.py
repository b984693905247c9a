"""Exact inference for binary columns, whose normal approximation fails when one value is rare."""

from typing import NamedTuple

import numpy as np
from scipy.special import betaln, chdtrc, chdtri, log_ndtr

from dask_distinf.means.hypothesis import MeanDifferences
from dask_distinf.means.skewness import is_too_skewed, scale_skewness
from dask_distinf.numerics.tails import UNDERFLOW
from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.column_moments import ColumnMoments

_GRID_SIZE = 512


def has_binary_moments(moments: ColumnMoments) -> Array:
    """Return the mask of the terms whose sums and squares are those of zeros and ones."""
    counts = moments.means * moments.sizes[:, None]
    tolerances = (1e-9 + 1e-12 * moments.sizes[:, None]) * (counts > 0.5)  # Tiny numbers are not zeros.
    with np.errstate(over="ignore"):
        has_integer_sum = np.abs(counts - counts.round()) <= tolerances
        has_binary_squares = np.abs(moments.squares - counts * (1 - moments.means)) <= tolerances
    return (has_integer_sum & has_binary_squares).all(axis=0)


def is_binary(differences: MeanDifferences) -> Array:
    """Return the mask of the binary terms whose null hypothesis is a proportion, or equal proportions."""
    moments = differences.moments
    if len(moments.labels) == 1:
        return has_binary_moments(moments) & (differences.null > 0) & (differences.null < 1)
    proportions = get_null_proportions(differences)
    has_both_values = np.minimum(proportions, 1 - proportions) * moments.sizes.sum() > 0.5
    return has_binary_moments(moments) & (differences.null == 0) & has_both_values


def get_null_proportions(differences: MeanDifferences) -> Array:
    """Return the proportion of ones under the null hypothesis. It has a meaning only for binary terms."""
    moments = differences.moments
    return differences.null if len(moments.labels) == 1 else moments.sizes @ moments.means / moments.sizes.sum()


def is_rare_binary(differences: MeanDifferences) -> Array:
    """Return the mask of the binary terms with too few ones, or too few zeros, for a normal approximation."""
    binary_mask = is_binary(differences)
    if not binary_mask.any():
        return binary_mask
    sizes = differences.moments.sizes
    proportions = np.where(binary_mask, get_null_proportions(differences), 0.5)
    variances = proportions * (1 - proportions)
    skewness = scale_skewness((1 - 2 * proportions) / np.sqrt(variances), sizes)
    return binary_mask & ((variances * sizes.min() < 5) | is_too_skewed(skewness, len(binary_mask)))


def find_violated_numbers(differences: MeanDifferences) -> Array:
    """Return the indices of the constants that differ from the null, except binary ones, which may be by chance."""
    indices = differences.violated_constants
    return indices[~is_binary(differences)[indices]]


class CountDistribution(NamedTuple):
    """The null distribution of a count: each value's probability and two-sided p-value."""

    probabilities: Array
    pvalues: Array
    scores: Array  # The chi-squared quantiles of the mid p-values.
    observed_index: int


def compute_count_distribution(differences: MeanDifferences, index: int) -> CountDistribution:
    """Return the binomial distribution of a term's ones; for two groups, the hypergeometric one of the last group's."""
    sizes = differences.moments.sizes
    counts = (differences.moments.means[:, index] * sizes).round()
    total = counts.sum()
    is_one_sample = len(sizes) == 1
    proportion = differences.null[index] if is_one_sample else total / sizes.sum()
    mean = proportion * sizes[-1]
    std = np.sqrt(proportion * (1 - proportion) / differences.variance_factor)
    radius = np.ceil(min(abs(counts[-1] - mean), 40 * std + 200) + 8 * std + 10)
    min_count = 0 if is_one_sample else max(0, np.ceil(total - sizes[0]))
    max_count = np.floor(sizes[0] if is_one_sample else min(sizes[1], total))
    values = np.arange(max(min_count, np.floor(mean - radius)), min(max_count, np.ceil(mean + radius)) + 1)
    odds = proportion / (1 - proportion) if is_one_sample else (total - values[:-1]) / (sizes[0] - total + values[1:])
    logs = np.concatenate([[0], np.log((sizes[-1] - values[:-1]) / values[1:] * odds).cumsum()])
    probabilities = np.exp(logs - logs.max())
    probabilities /= probabilities.sum()
    tails = np.minimum(probabilities.cumsum(), probabilities[::-1].cumsum()[::-1])
    return CountDistribution(
        probabilities=probabilities,
        pvalues=(2 * tails).clip(0, 1),
        scores=chdtri(1, (2 * tails - probabilities).clip(1e-300, 1)),
        observed_index=int(np.clip(counts[-1] - values[0], 0, len(values) - 1)),
    )


def _compute_log_binomial(n: Array | float, k: Array | float) -> Array:
    return -np.log1p(n) - betaln(n - k + 1, k + 1)


def _compute_log_far_tail(differences: MeanDifferences, index: int) -> float:
    """Return the log tail beyond a count that is far from its mean, where the probabilities fall geometrically."""
    sizes = differences.moments.sizes
    counts = (differences.moments.means[:, index] * sizes).round()
    values = counts[-1] + np.array([0, np.sign(differences.values[index])])  # The observed count, and the next one.
    logs = _compute_log_binomial(sizes[-1], values)
    if len(sizes) == 1:
        proportion = differences.null[index]
        logs += values * np.log(proportion) + (sizes[0] - values) * np.log1p(-proportion)
    else:
        total = counts.sum()
        logs += _compute_log_binomial(sizes[0], total - values) - _compute_log_binomial(sizes.sum(), total)
    return float(logs[0] - np.log(-np.expm1(logs[1] - logs[0])))


def run_count_tests(differences: MeanDifferences, indices: Array) -> tuple[Array, Array]:
    """Return the z-scores and two-sided log p-values of binary terms. Large counts use the normal approximation."""
    proportions = get_null_proportions(differences)[indices]
    variances = proportions * (1 - proportions)
    scores = differences.values[indices] / np.sqrt(variances * differences.variance_factor)
    log_pvalues = np.log(2) + log_ndtr(-np.abs(scores))
    for i in np.flatnonzero(variances / differences.variance_factor < 1e4):
        distribution = compute_count_distribution(differences, indices[i])
        pvalue = distribution.pvalues[distribution.observed_index]
        is_interior = pvalue > UNDERFLOW and 0 < distribution.observed_index < len(distribution.pvalues) - 1
        if is_interior or abs(scores[i]) < 8:
            log_pvalues[i] = np.log(pvalue)
        else:
            log_pvalues[i] = min(np.log(2) + _compute_log_far_tail(differences, indices[i]), 0)
    return scores, log_pvalues


def add_count_scores(statistic: float, df: int, distributions: list[CountDistribution]) -> tuple[float, float]:
    """Return the sum of a chi-squared `statistic` and independent counts' scores, and its p-value by convolution."""
    total = statistic + sum(distribution.scores[distribution.observed_index] for distribution in distributions)
    if not 0 < total < np.inf:
        return total, float(total == 0)
    step = total / _GRID_SIZE
    cells = [np.rint(distribution.scores / step).clip(0, 2 * _GRID_SIZE).astype(int) for distribution in distributions]
    observed_cell = sum(cell[part.observed_index] for cell, part in zip(cells, distributions, strict=True))
    last_cell = int(observed_cell + statistic / step) + 1  # It holds all the sums that certainly exceed the total.
    probabilities = np.zeros(last_cell + 1)
    probabilities[0] = 1
    for cell, distribution in zip(cells, distributions, strict=True):
        convolution = np.convolve(probabilities, np.bincount(cell, distribution.probabilities))
        probabilities = np.append(convolution[:last_cell], convolution[last_cell:].sum())
    remainders = statistic + (observed_cell - np.arange(last_cell + 1)) * step
    return total, min(float(probabilities @ (chdtrc(df, remainders.clip(0)) if df else remainders <= 0)), 1.0)
