"""Intervals that invert the score test, and so need no density. Counts and targets with many zeros have none.

Let a be a row's influence on one coefficient, and r its residual. If the fit moves by t * a, the row changes sides at
t = r / a, and the score sum(a * (tau - 1{r < t a})) changes by |a|. That score is normal for any distribution of the
target. So a histogram of r / a, weighted by |a|, shows how far the coefficient can move before the test rejects.

The rows with a > 0 and those with a < 0 move separately, and their distances add in quadrature (Zou and Donner's
MOVER). For the difference of two groups, this combines the order-statistic intervals of the two quantiles.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from dask_distinf.regression.quantile.smoothing import Query, Smoother
from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.table import Table

# A bin is given by the exponent and the two leading mantissa bits of a float64, so there are four in each octave.
_BINS_PER_SIDE = 128
_MIN_EXPONENT = -6
_BIN_SHIFT = 50
_FIRST_BIN = 4 * (1023 + _MIN_EXPONENT)
_POSITIVE_EDGES = ((_FIRST_BIN + np.arange(1, _BINS_PER_SIDE + 1, dtype=np.int64)) << _BIN_SHIFT).view(np.float64)
_EDGES = np.concatenate([-_POSITIVE_EDGES[::-1], [0], _POSITIVE_EDGES])
_DIRECTIONS = np.array([-1, 1])[:, None, None]
_MAX_CROSSED_FRACTION = 0.8
_MIN_TIE_RATIO = 4  # A bin holds ties if it has this many rows, and this many times the weight of its two neighbors.
_MIN_SIDE_FRACTION = 1e-20  # Influences with a smaller fraction of the sum of squares are rounding errors.
_TINY = 1e-300


class CrossingSums(NamedTuple):
    """Additive sums over the rows. The axes of each array are the coefficient and the sign of the influence a."""

    histograms: Array  # Of r / a, weighted by |a|, on a last axis.
    crossed: Array  # The part of the sum of |a| that has changed sides at the fit, where ties count in part.
    squares: Array  # Of a.
    fourths: Array
    score_variances: Array  # Of a^2 times the row's squared score.
    slopes: Array  # Of a^2 times the density: the change of the coefficient for each unit of t.


@njit(cache=True, nogil=True, error_model="numpy")
def _add_crossings(
    influences: Array,
    residuals: Array,
    scores: Array,
    densities: Array,
    weights: Array,
    is_sampling: bool,
    quantile: float,
    histograms: Array,
    sums: Array,
) -> None:
    """Add to `histograms`, and to the other fields of `CrossingSums`, which are the rows of `sums`."""
    ratios = np.empty(len(residuals))
    ratio_bits = ratios.view(np.int64)
    for k in range(len(influences)):
        _add_side_sums(influences[k], scores, densities, weights, is_sampling, quantile, sums[:, k])
        for i in range(len(residuals)):
            ratios[i] = residuals[i] / influences[k, i]
        for i in range(len(residuals)):
            influence = influences[k, i]
            offset = min(max(((ratio_bits[i] >> _BIN_SHIFT) & 0x1FFF) - _FIRST_BIN, 0), _BINS_PER_SIDE - 1)
            index = _BINS_PER_SIDE + (offset ^ (ratio_bits[i] >> 63))
            histograms[k, int(influence < 0), index] += abs(influence) * weights[i]


@njit(cache=True, nogil=True, fastmath=True)
def _add_side_sums(
    influences: Array, scores: Array, densities: Array, weights: Array, is_sampling: bool, quantile: float, sums: Array
) -> None:
    for side in range(2):
        sign = 1.0 - 2 * side
        crossed = 0.0
        squares = 0.0
        fourths = 0.0
        score_variances = 0.0
        slopes = 0.0
        for i in range(len(influences)):
            size = max(sign * influences[i], 0.0)
            below = quantile - scores[i]  # The smoothed indicator of a negative residual.
            # A frequency weight repeats an observation, and a sampling weight scales its influence.
            scaled_size = size * weights[i] if is_sampling else size
            square = size * scaled_size * weights[i]
            crossed += size * weights[i] * (side + sign * below)
            squares += square
            fourths += square * scaled_size * scaled_size
            score_variances += square * (quantile * quantile + below * (1 - 2 * quantile))
            slopes += size * size * weights[i] * densities[i]
        sums[0, side] += crossed
        sums[1, side] += squares
        sums[2, side] += fourths
        sums[3, side] += score_variances
        sums[4, side] += slopes


def sum_crossings(table: Table, smoother: Smoother, queries: list[Query], contrasts: Array) -> tuple[CrossingSums, ...]:
    """Return one partition's sums for each of `queries`. Scale `contrasts` so that t = 1 is about a standard error."""
    predictor = smoother.predictor
    histograms = np.zeros((len(queries), predictor.size, 2, 2 * _BINS_PER_SIDE))
    sums = np.zeros((len(queries), 5, predictor.size, 2))
    for block in smoother.iterate_blocks(predictor.read_rows(table)):
        for index, query in enumerate(queries):
            smoothed = block.evaluate(query)
            _add_crossings(
                np.ascontiguousarray(predictor.dot(block.batch.block, contrasts[index]).T),
                smoothed.residuals,
                smoothed.scores,
                smoothed.densities,
                block.weights,
                predictor.weight_type == "sampling",
                query.quantile,
                histograms[index],
                sums[index],
            )
    return tuple(CrossingSums(histograms[index], *sums[index]) for index in range(len(queries)))


class ScoreInterval(NamedTuple):
    """For each coefficient: the distance to the farther end of its interval, and whether an end is at tied rows."""

    half_widths: Array
    is_tied: Array


def compute_score_interval(sums: CrossingSums, score_stds: Array, quantile: float, z: float) -> ScoreInterval:
    """Return how far each coefficient can move until the score is `z` times `score_stds`.

    `score_stds` has the shape of `sums.crossed`. Where a side has too few rows to reach `z`, the distance at which
    most of them have crossed is extrapolated. The first axis of the arrays here is the direction: down, then up.
    """
    cumulative = np.cumulative_sum(sums.histograms, axis=-1, include_initial=True)
    typical_influences = np.sqrt(sums.fourths / np.maximum(sums.squares, _TINY))
    # Rows of negligible influence cross only at huge distances, so they do not count as available.
    tails = np.array([[[quantile, 1 - quantile]], [[1 - quantile, quantile]]])
    effective_totals = tails * sums.squares / np.maximum(typical_influences, _TINY)
    available = np.clip([sums.crossed, cumulative[..., -1] - sums.crossed], 0, effective_totals)
    steps = np.minimum(z * score_stds, _MAX_CROSSED_FRACTION * available)
    targets = sums.crossed + _DIRECTIONS * steps

    bins = (cumulative[..., 1:-1] < targets[..., None]).sum(axis=-1)
    edge_indices = (bins[..., None] + np.arange(-1, 3)).clip(0, len(_EDGES) - 1)
    before, start, stop, after = np.moveaxis(np.take_along_axis(cumulative[None], edge_indices, axis=-1), -1, 0)
    masses = stop - start
    is_tied = masses > _MIN_TIE_RATIO * np.maximum(after - before - masses, typical_influences)
    # Tied rows are somewhere in their bin, so only its outer edge is sure to include them.
    fractions = np.where(is_tied, _DIRECTIONS > 0, (targets - start).clip(0, masses) / np.maximum(masses, _TINY))
    ends = _EDGES[bins] + fractions * np.diff(_EDGES)[bins]
    extrapolation = z * score_stds / np.where(steps > 0, steps, np.inf)
    distances = np.linalg.norm(np.maximum(_DIRECTIONS * ends, 0) * extrapolation * sums.slopes, axis=-1)
    is_material = sums.squares > _MIN_SIDE_FRACTION * sums.squares.sum(axis=-1, keepdims=True)
    return ScoreInterval(half_widths=distances.max(axis=0), is_tied=(is_tied & is_material).any(axis=(0, 2)))
