"""The distribution of one eigenvalue of a noisy matrix given the others, and the noise levels at a given rank."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from dask_distinf.errors import DataError
from dask_distinf.summaries.blocks import Array

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(10)
_PANELS = np.concatenate([[0], 2.0 ** np.arange(-44, 0), 1 - 2.0 ** np.arange(-2, -8, -1), [1]])
_POINTS = (_PANELS[:-1, None] + np.diff(_PANELS)[:, None] * (_NODES + 1) / 2).ravel()  # Dense near zero.
_LOG_WEIGHTS = np.log(np.diff(_PANELS)[:, None] * _WEIGHTS / 2).ravel()
_OPEN_END = 60.0
_MIN_UNIQUENESS = 1e-9


NoiseModel = Literal["columns", "equal", "known"]


class Spectrum(NamedTuple):
    """The noise level of each column, and the squared singular values in units of it, in decreasing order."""

    eigenvalues: Array
    noise_levels: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class Spectra:
    """The spectrum of the cross-products of `row_count` rows under each hypothesis about their rank."""

    products: Array
    row_count: float
    noise: NoiseModel
    known_levels: Array
    _by_rank: dict[int, Spectrum] = field(default_factory=dict)

    def count_testable_ranks(self) -> int:
        """Return how many ranks, from zero on, leave degrees of freedom by which to test them."""
        p = len(self.products)
        if self.noise != "columns":
            count = int(min(self.row_count, p)) - (self.noise == "equal")
        elif self.row_count > p:
            count = sum((p - rank) ** 2 > p + rank for rank in range(p))
        else:
            raise DataError(
                f"A noise level for each of {p:,} columns needs more rows than that. If the columns are in comparable "
                'units, pass sigma="equal".'
            )
        if count < 1:
            raise DataError("A rank test needs at least two rows to spare, and two columns that are not redundant.")
        return count

    def get_spectrum(self, rank: int) -> Spectrum:
        """Return the spectrum with the noise levels that a signal of this rank implies."""
        key = rank if self.noise == "columns" else 0
        if key not in self._by_rank:
            levels = self.known_levels
            if self.noise == "columns":
                norms = np.sqrt(self.products.diagonal())
                levels = norms * np.sqrt(_estimate_uniquenesses(self._scale_products(norms), rank) / self.row_count)
            values = np.linalg.eigvalsh(self._scale_products(levels))[::-1][: int(min(self.row_count, len(levels)))]
            self._by_rank[key] = Spectrum(np.maximum(values, 1e-16 * values[0]), levels)
        values, levels = self._by_rank[key]
        if self.noise != "equal":
            return Spectrum(values, levels)
        variance = values[rank:].sum() / ((self.row_count - rank) * (len(levels) - rank))
        return Spectrum(values / variance, levels * np.sqrt(variance))

    def compute_eigenvector(self, rank: int) -> Array:
        """Return the eigenvector that the test of this rank is about."""
        values, vectors = _compute_leading_eigenpairs(
            self._scale_products(self.get_spectrum(rank).noise_levels), rank + 1
        )
        return vectors[:, values.argmin()]

    def compute_log_pvalue(self, rank: int, variance_inflation: float = 1.0) -> float:
        """Return the log p-value of this rank. The rows count for `variance_inflation` times fewer."""
        p = len(self.products)
        long_side = max(self.row_count, p)
        if self.noise == "columns":
            # Fitting p noise levels in place of one leaves the trailing values closer together, as more rows would.
            free_count = (p - rank) * (p - rank + 1) / 2
            long_side = max(self.row_count / variance_inflation, p) * (free_count - 1) / (free_count - p)
        return _compute_conditional_log_p(self.get_spectrum(rank).eigenvalues, rank, long_side, self.noise == "known")

    def _scale_products(self, scales: Array) -> Array:
        return self.products / scales / scales[:, None]


def _compute_conditional_log_p(values: Array, k: int, long_side: float, known_noise: bool) -> float:
    """Return the log probability that eigenvalue `k` (from 0) is as large as it is, given the others and a rank of `k`.

    `values` are the squared singular values, in decreasing order, of a matrix whose longer side is `long_side`. With
    unit noise, their density in v is exp(-v / 2) v^((long_side - p - 1) / 2) prod |v - other|. With unknown noise its
    scale is integrated out, and a power of the sum of the trailing values replaces the exponential.
    """
    from scipy.optimize import minimize_scalar  # Slow to import, and not needed by the other test of matrices.

    p = len(values)
    observed = values[k]
    others = np.delete(values, k) / observed
    rest = values[k + 1 :].sum() / observed

    def compute_log_density(t: Array) -> Array:
        """Return it at t = log(v / observed), less a constant."""
        growth = np.expm1(t)
        decay = observed * growth if known_noise else (long_side - k) * (p - k) * np.log1p(growth / (1 + rest))
        distances = np.abs(np.subtract.outer(np.exp(t), others))
        return ((long_side - p + 1) * t - decay) / 2 + np.log(np.maximum(distances, 1e-300)).sum(axis=-1)

    high = np.log(others[k - 1]) if k else _OPEN_END
    low = np.log(max(others[k], 1e-300)) if k + 1 < p else -_OPEN_END - max(np.log(observed), 0)
    if min(high, -low) < 1e-12:  # A tie, which continuous noise never gives.
        return 0.0
    mode = minimize_scalar(lambda t: -compute_log_density(t), bounds=(low, high), options={"xatol": 1e-12}).x

    def compute_log_mass(start: float, stop: float) -> float:
        peak = min(max(mode, start), stop)
        sides = [end - peak for end in (start, stop) if end != peak]
        logs = np.array(
            [compute_log_density(peak + side * _POINTS) + _LOG_WEIGHTS + np.log(abs(side)) for side in sides]
        )
        return logs.max() + np.log(np.exp(logs - logs.max()).sum())

    return float(-np.logaddexp(0, compute_log_mass(low, 0) - compute_log_mass(0, high)))


def _compute_leading_eigenpairs(matrix: Array, count: int) -> tuple[Array, Array]:
    """Return the largest eigenvalues of a symmetric matrix, and their vectors."""
    from scipy.sparse.linalg import eigsh

    if len(matrix) > max(100, 8 * count):
        return eigsh(matrix, count, which="LA", v0=np.random.default_rng(0).normal(size=len(matrix)))
    values, vectors = np.linalg.eigh(matrix)
    return values[-count:], vectors[:, -count:]


def _estimate_uniquenesses(correlation: Array, rank: int) -> Array:
    """Return the maximum likelihood fraction of each column's variance that is noise, for a signal of `rank`."""
    from scipy.optimize import minimize

    p = len(correlation)
    if not rank:
        return np.ones(p)

    def compute_discrepancy(logs: Array) -> tuple[float, Array]:
        """Return the sum of v - log v - 1 over the noise's eigenvalues, less a constant, and its gradient."""
        precisions = np.exp(-logs)
        values, vectors = _compute_leading_eigenpairs(
            correlation * np.outer(np.sqrt(precisions), np.sqrt(precisions)), rank
        )
        values = np.maximum(values, 1)
        value = np.sum(precisions + logs) - np.sum(values - np.log(values) - 1)
        return value, 1 - precisions + vectors**2 @ (values - 1)

    start = np.log(np.clip((1 - rank / (2 * p)) / np.linalg.inv(correlation).diagonal(), _MIN_UNIQUENESS, 1))
    bounds = [(np.log(_MIN_UNIQUENESS), 0)] * p
    options = {"ftol": 1e-14, "gtol": 1e-6, "maxiter": 500}
    return np.exp(minimize(compute_discrepancy, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x)
