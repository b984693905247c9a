"""The distribution of the largest t statistic over all submodels (PoSI), or over all contrasts (Scheffé)."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from dask_distinf.numerics.pivots import find_increasing_root
from dask_distinf.numerics.psd import factorize_psd
from dask_distinf.numerics.tails import UNDERFLOW, log_chi2_sf, log_f_sf
from dask_distinf.selective.alternatives.full_model import FullModel
from dask_distinf.summaries.blocks import Array

MAX_COEFFICIENTS = 120_000  # All submodels of 14 features.
_DIRECTION_COUNT = 2000
_BATCH_COEFFICIENTS = 100
_RIDGE = 1e-10


@dataclass(frozen=True)
class MaxT:
    """The largest |t| as a cosine, drawn from `cosines`, times the norm of noise in `rank` dimensions.

    Scheffé's cosine is always one.
    """

    cosines: Array
    rank: int

    def compute_sf(self, t: float, df: float) -> float:
        """Return P(max |T| > t) for a noise level with `df` degrees of freedom."""
        squares = (t / self.cosines) ** 2
        tails = (
            special.chdtrc(self.rank, squares) if df == np.inf else special.fdtrc(self.rank, df, squares / self.rank)
        )
        return float(tails.mean())

    def compute_log_sf(self, t: float, df: float) -> float:
        """Return the log of `compute_sf`. Where that underflows, the largest cosine gives an upper bound."""
        if (tail := self.compute_sf(t, df)) > UNDERFLOW:
            return math.log(tail)
        square = float(t / self.cosines.max()) ** 2
        return log_chi2_sf(square, self.rank) if df == np.inf else log_f_sf(square / self.rank, self.rank, df)

    def compute_quantile(self, confidence_level: float, df: float) -> float:
        """Return the t that max |T| stays below with probability `confidence_level`."""
        return math.exp(find_increasing_root(lambda u: 1 - confidence_level - self.compute_sf(math.exp(u), df), 1.0))

    def coarsen(self) -> MaxT:
        """Return nearly the same distribution from a twentieth of the cosines, for when each t has its own df."""
        if len(self.cosines) == 1:
            return self
        return MaxT(np.sort(self.cosines).reshape(-1, 20).mean(axis=1), self.rank)


def count_coefficients(feature_count: int, max_size: int) -> int:
    """Return the number of coefficients in all submodels. A count above `MAX_COEFFICIENTS` may be too low."""
    return sum(size * math.comb(feature_count, size) for size in range(1, min(max_size, 20) + 1))


def simulate_posi(full_model: FullModel, effect_covariance: Array | None, max_size: int) -> MaxT:
    """Return the distribution of the largest |t| of any coefficient in any submodel of at most `max_size` terms.

    `effect_covariance` is that of all effects of the full model, or None for constant noise.
    """
    factor = _factorize_score_covariance(full_model, effect_covariance)
    directions = np.random.default_rng(0).standard_normal((full_model.rank, _DIRECTION_COUNT))
    scores = factor @ (directions / np.linalg.norm(directions, axis=0))
    max_cosines = np.zeros(_DIRECTION_COUNT)
    for size in range(1, max_size + 1):
        models = np.array(list(itertools.combinations(range(len(scores)), size)))
        for batch in np.array_split(models, -(-len(models) * size // _BATCH_COEFFICIENTS)):
            loadings = _compute_loadings(full_model, batch)
            loadings /= np.linalg.norm(loadings @ factor[batch], axis=2, keepdims=True)
            max_cosines = np.maximum(max_cosines, np.abs(loadings @ scores[batch]).max(axis=(0, 1)))
    return MaxT(max_cosines, full_model.rank)


def _factorize_score_covariance(full_model: FullModel, effect_covariance: Array | None) -> Array:
    """Return F, with a row for each term and a column for each dimension, such that F F' is the score's covariance."""
    problem = full_model.problem
    coding = full_model.coding
    basis = coding.basis_indices
    covariance = problem.gram.get_block(basis)
    if effect_covariance is not None:
        to_score = covariance * problem.norms[basis] @ np.linalg.pinv(coding.contrasts.toarray())
        eigenvalues, eigenvectors = np.linalg.eigh(to_score @ effect_covariance @ to_score.T)
        covariance = eigenvectors * eigenvalues.clip(_RIDGE * eigenvalues[-1]) @ eigenvectors.T
    order = full_model.canonical_order.argsort()[basis].argsort()
    signs = full_model.canonical_signs[basis][order]
    root = factorize_psd(covariance[np.ix_(order, order)] * np.outer(signs, signs), min_pivot=0.0)
    assert root is not None
    factor = np.zeros((problem.feature_count, len(basis)))
    factor[basis[order]] = signs[:, None] * root
    for indices in coding.level_groups:
        factor[indices[0]] = problem.matrix[indices[0], basis] @ full_model.fit.inverse @ factor[basis]
    return factor


def _compute_loadings(full_model: FullModel, models: Array) -> Array:
    """Return for each row of `models` the matrix from its scores to its effects, up to a factor for each effect."""
    coding = full_model.coding
    blocks = full_model.problem.matrix[models[:, :, None], models[:, None, :]]
    if not coding.level_groups:
        return np.linalg.inv(blocks)
    is_complete = np.zeros(models.shape, dtype=bool)  # Marks the levels of the columns that have all their levels.
    is_fitted = np.ones(models.shape, dtype=bool)
    contrasts = np.zeros(full_model.problem.matrix.shape)
    contrasts[:, coding.basis_indices] = coding.contrasts.toarray() / full_model.problem.norms[coding.basis_indices]
    for indices in coding.level_groups:
        is_member = np.isin(models, indices)
        is_complete |= is_member & (is_member.sum(axis=1, keepdims=True) == len(indices))
        is_fitted &= ~(is_complete & (models == indices[0]))
    identity = np.eye(models.shape[1])
    inverses = np.linalg.inv(
        np.where(is_fitted[:, :, None] & is_fitted[:, None, :], blocks, identity) + _RIDGE * identity
    )
    return np.where(is_complete[:, :, None], contrasts[models[:, :, None], models[:, None, :]], identity) @ inverses
