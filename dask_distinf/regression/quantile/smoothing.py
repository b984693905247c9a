"""The smoothed check loss on a partition's rows, for several quantiles at once.

With s = sqrt(r^2 + h^2), the loss of a residual r is (tau - 1/2) r + s / 2 - h^2 / (4 s). This is the check loss
convolved with the density of Student's t with four degrees of freedom, which costs only a square root.

A row's bandwidth is ``scale * (leverage / tail)^(1/3)``, where tail = min(tau, 1 - tau), so the rows of a rare level
get a wide one. That bandwidth estimates the density for the standard errors. The loss uses a narrower one, so that
its minimum is close to the exact fit.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numba import njit

from dask_distinf.models.descent import Expansion
from dask_distinf.models.predictor import Batch, Predictor, QuadraticForm, copy_block
from dask_distinf.numerics.pool import allocate_array
from dask_distinf.summaries.blocks import Array, Block, CrossProducts, RowBlocks
from dask_distinf.summaries.table import Table

_MIN_BANDWIDTH_RATIO = 0.2  # Of the loss's bandwidth to the density's.
_ATTRACTION = 0.8  # Set by simulation, so that the intervals of rare levels cover.
_SCALE_THRESHOLD = 4.0  # A row's log scale is ignored if its square is below this multiple of the leverage.
_MAX_LOG_SCALE = 15.0
_RESIDUAL_FLOOR = 0.05  # In typical residuals. It keeps the logarithm finite for rows that lie on the fit.

_BINS_PER_SIDE = 128
_BIN_UNIT = 0.05
_BIN_LOG_RATIO = 0.1
_BIN_OFFSETS = np.arange(-_BINS_PER_SIDE, _BINS_PER_SIDE + 1)
RESIDUAL_EDGES = np.sign(_BIN_OFFSETS) * _BIN_UNIT * np.expm1(_BIN_LOG_RATIO * np.abs(_BIN_OFFSETS))


class Bandwidth(NamedTuple):
    """The bandwidths' scale: `scale`, times ``exp(x @ log_scale_coef)`` if the residuals' size depends on x."""

    scale: float
    log_scale_coef: Array | None = None


class Query(NamedTuple):
    """The point at which a round evaluates the loss of one quantile."""

    quantile: float
    coef: Array
    bandwidth: Bandwidth
    previous_bandwidth: Bandwidth
    damping: float = 0.0
    is_bandwidth_final: bool = True
    typical_residual: float = 0.0  # Set to request the sums of the scale model.


class RoundTotals(NamedTuple):
    """The additive answer to a `Query`. Relative residuals are divided by their row's relative scale."""

    expansion: Expansion
    previous_loss: float  # At the previous bandwidth.
    root_sum: float = 0.0  # Of the fourth roots of the absolute relative residuals.
    histogram: Array | None = None  # Of the relative residuals, until the bandwidth is final.
    log_residual_products: Array | None = None  # X' log|r|, followed by the sum of log|r|.
    score_drift: Array | None = None  # At the final bandwidth: the score's derivative in log h,
    density_hessian: Array | None = None  # and the Hessian at the density's bandwidth.


class SmoothedRows(NamedTuple):
    """Unweighted values for each row of a block, which are valid until the next block."""

    residuals: Array
    relative_scales: Array
    scores: Array
    curvatures: Array
    drifts: Array
    densities: Array
    losses: Array
    previous_losses: Array


@njit(cache=True, nogil=True, error_model="numpy", fastmath=True)
def _evaluate_kernel(
    residuals: Array,
    leverage_roots: Array,
    scales: Array,
    previous_scales: Array,
    quantile: float,
    damping: float,
    output: Array,
) -> None:
    """Fill the rows of `output` with the fields of `SmoothedRows` from `scores` on."""
    tail_factor = min(quantile, 1 - quantile) ** (-1 / 3)
    tilt = quantile - 0.5
    for i in range(len(residuals)):
        residual = residuals[i]
        wide = leverage_roots[i] * tail_factor
        narrow = wide * min(max(wide, _MIN_BANDWIDTH_RATIO), 1.0)
        narrow_square = (narrow * scales[i]) ** 2
        inverse = 1 / np.sqrt(residual * residual + narrow_square)
        sign = residual * inverse
        kernel = 0.75 * (narrow_square * inverse * inverse) ** 2 * inverse
        output[0, i] = tilt + sign * (0.75 - 0.25 * sign * sign)
        # A fraction of the reweighted least-squares curvature bounds the step where no residual is near zero.
        output[1, i] = max(kernel, max(damping, leverage_roots[i] ** 2) * (0.5 + tilt * sign) * inverse)
        output[2, i] = -kernel * residual
        wide_square = (wide * scales[i]) ** 2
        wide_inverse = 1 / np.sqrt(residual * residual + wide_square)
        density = 0.75 * (wide_square * wide_inverse * wide_inverse) ** 2 * wide_inverse
        # The fit moves toward rows of high leverage, which inflates their density.
        output[3, i] = density / (1 + _ATTRACTION * density * scales[i] * wide**3)
        output[4, i] = tilt * residual + (0.5 * residual * residual + 0.25 * narrow_square) * inverse
        previous_square = (narrow * previous_scales[i]) ** 2
        previous_size = np.sqrt(residual * residual + previous_square)
        output[5, i] = tilt * residual + (0.5 * residual * residual + 0.25 * previous_square) / previous_size


class Smoother(NamedTuple):
    """What all rounds share: the predictor, the quadratic form of the leverages, and the factor of the weights."""

    predictor: Predictor
    leverage_matrix: Array
    min_leverage: float
    weight_scale: float

    def iterate_blocks(self, rows: RowBlocks) -> Iterator[SmoothingBlock]:
        """Yield each block of `rows`, with its leverages."""
        form = QuadraticForm(self.predictor, rows, np.arange(self.predictor.size), self.leverage_matrix)
        for batch in self.predictor.iterate_batches(rows):
            leverages = np.maximum(form.evaluate(batch.block), self.min_leverage)
            yield SmoothingBlock(self.predictor, batch, leverages, self.weight_scale)


class SmoothingBlock:
    """A batch of rows on which the loss of any `Query` can be evaluated."""

    def __init__(self, predictor: Predictor, batch: Batch, leverages: Array, weight_scale: float) -> None:
        self.batch = batch
        self.weights = np.full(len(leverages), batch.weights * weight_scale)
        self._predictor = predictor
        self._leverages = leverages
        self._leverage_roots = np.cbrt(leverages)
        self._output = allocate_array(6, len(leverages))

    def evaluate(self, query: Query) -> SmoothedRows:
        """Return the rows' losses and derivatives."""
        residuals = self.batch.y - self._predictor.dot(self.batch.block, query.coef)
        relative_scales = self._compute_relative_scales(query.bandwidth)
        previous_relative_scales = relative_scales
        if query.previous_bandwidth.log_scale_coef is not query.bandwidth.log_scale_coef:
            previous_relative_scales = self._compute_relative_scales(query.previous_bandwidth)
        _evaluate_kernel(
            residuals,
            self._leverage_roots,
            relative_scales * query.bandwidth.scale,
            previous_relative_scales * query.previous_bandwidth.scale,
            query.quantile,
            query.damping,
            self._output,
        )
        return SmoothedRows(residuals, relative_scales, *self._output)

    def _compute_relative_scales(self, bandwidth: Bandwidth) -> Array:
        """Return the scale model's predictions, shrunk toward 1 where few rows support them."""
        if bandwidth.log_scale_coef is None:
            return np.ones(len(self._leverages))
        logs = self._predictor.dot(self.batch.block, bandwidth.log_scale_coef)
        shrinkage = np.maximum(1 - _SCALE_THRESHOLD * self._leverages / (logs * logs + 1e-300), 0)
        return np.exp((logs * shrinkage * (1 - self._leverages)).clip(-_MAX_LOG_SCALE, _MAX_LOG_SCALE))


class _QueryAccumulator:
    """Sums one partition's rows into the `RoundTotals` of one query."""

    def __init__(self, predictor: Predictor, rows: RowBlocks, query: Query) -> None:
        self._predictor = predictor
        self._query = query
        self._loss = 0.0
        self._previous_loss = 0.0
        self._score = np.zeros(predictor.size)
        self._hessian = CrossProducts(rows)
        self._root_sum = 0.0
        self._histogram = np.zeros(2 * _BINS_PER_SIDE)
        self._log_residual_products = np.zeros(predictor.size + 1)
        self._score_drift = np.zeros(predictor.size)
        self._density_hessian = CrossProducts(rows)

    def add(self, smoothing_block: SmoothingBlock, *, overwrite: bool) -> None:
        """Add a block. With `overwrite`, its values are overwritten."""
        block = smoothing_block.batch.block
        weights = smoothing_block.weights
        smoothed = smoothing_block.evaluate(self._query)
        self._loss += smoothed.losses @ weights
        self._previous_loss += smoothed.previous_losses @ weights
        self._score += self._predictor.tdot(block, smoothed.scores * weights)
        if self._query.is_bandwidth_final:
            self._score_drift += self._predictor.tdot(block, smoothed.drifts * weights)
            self._density_hessian.add(copy_block(block), smoothed.densities * weights)
        else:
            self._add_residuals(block, smoothed, weights)
        self._hessian.add(block if overwrite else copy_block(block), smoothed.curvatures * weights)

    def _add_residuals(self, block: Block, smoothed: SmoothedRows, weights: Array) -> None:
        """Add to the sums from which the client chooses the next bandwidth."""
        relative_residuals = smoothed.residuals / smoothed.relative_scales
        sizes = np.abs(relative_residuals)
        self._root_sum += np.sqrt(np.sqrt(sizes)) @ weights
        offsets = np.log1p(sizes / (self._query.bandwidth.scale * _BIN_UNIT)) / _BIN_LOG_RATIO
        bins = np.copysign(np.minimum(offsets, _BINS_PER_SIDE - 0.5), relative_residuals) + _BINS_PER_SIDE
        self._histogram += np.bincount(bins.astype(np.intp), weights, len(self._histogram))
        if self._query.typical_residual:
            floored_sizes = (sizes / self._query.typical_residual + _RESIDUAL_FLOOR) * smoothed.relative_scales
            logs = np.log(floored_sizes) * weights
            self._log_residual_products += np.append(self._predictor.tdot(block, logs), logs.sum())

    def to_message(self) -> RoundTotals:
        """Return the sums."""
        expansion = Expansion(self._loss, self._score, self._predictor.finalize_products(self._hessian))
        totals = RoundTotals(expansion=expansion, previous_loss=self._previous_loss)
        if self._query.is_bandwidth_final:
            density_hessian = self._predictor.finalize_products(self._density_hessian)
            return totals._replace(score_drift=self._score_drift, density_hessian=density_hessian)
        return totals._replace(
            root_sum=self._root_sum,
            histogram=self._histogram,
            log_residual_products=self._log_residual_products if self._query.typical_residual else None,
        )


def sum_smoothed_losses(table: Table, smoother: Smoother, queries: list[Query]) -> tuple[RoundTotals, ...]:
    """Return one partition's totals for each of `queries`."""
    rows = smoother.predictor.read_rows(table)
    accumulators = [_QueryAccumulator(smoother.predictor, rows, query) for query in queries]
    for block in smoother.iterate_blocks(rows):
        for accumulator in accumulators:
            accumulator.add(block, overwrite=accumulator is accumulators[-1])
    return tuple(accumulator.to_message() for accumulator in accumulators)
