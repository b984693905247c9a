"""How much more an eigenvalue varies than Gaussian rows would make it.

In skewed or heavy-tailed columns, a few rows that are extreme in two columns at once give a spurious correlation. The
part of an eigenvalue that is due to correlation is a sum over rows, so its variance can be measured. Its ratio to the
Gaussian variance is the factor by which the effective number of rows is smaller.
"""

from collections.abc import Sequence

import numpy as np

from dask_distinf.engine.dataset import Dataset
from dask_distinf.engine.reduction import Reduction
from dask_distinf.summaries.blocks import Array, RowBlocks
from dask_distinf.summaries.moments import Moments
from dask_distinf.summaries.table import Table
from dask_distinf.summaries.terms import Term


def estimate_variance_inflation(
    dataset: Dataset, moments: Moments, center: Array, covariance: Array, eigenvectors: Array, noise_levels: Array
) -> Array:
    """Return a factor of at least one for each row of `eigenvectors`, from one pass.

    Row k is an eigenvector of `covariance`, which is taken about `center`, in units of row k of `noise_levels`.
    """
    directions = eigenvectors / noise_levels
    diagonal_weights = eigenvectors**2 / covariance.diagonal()
    columns = [*moments.columns, *filter(None, [moments.weight_column])]
    first, second = dataset.run(
        Reduction(
            columns,
            _sum_contributions,
            broadcast=(moments.terms, tuple(columns), moments.weight_column, center, directions, diagonal_weights),
            is_row_additive=True,
        )
    )
    variances = second / moments.n - (first / moments.n) ** 2
    # For Gaussian x and a symmetric A, x'Ax has the variance 2 tr((A covariance)^2).
    mapped = directions @ covariance
    gaussian_variances = 2 * (
        np.einsum("kj,kj->k", mapped, directions) ** 2
        - 2 * np.einsum("kj,kj->k", mapped**2, diagonal_weights)
        + np.einsum("kj,kj->k", diagonal_weights @ covariance**2, diagonal_weights)
    )
    return np.maximum(variances / np.maximum(gaussian_variances, 1e-12), 1)


def _sum_contributions(
    table: Table,
    terms: Sequence[Term],
    columns: Sequence[str],
    weight_column: str | None,
    center: Array,
    directions: Array,
    diagonal_weights: Array,
) -> Array:
    """Return the sums, and the sums of squares, of the rows' contributions to each eigenvalue through correlation."""
    sums = np.zeros((2, len(directions)))
    for block in RowBlocks(table, terms, columns, center):
        weights = table.get_numbers(weight_column)[block.indices] if weight_column else np.ones(len(block))
        contributions = (directions @ block.dense) ** 2
        contributions -= diagonal_weights @ np.square(block.dense, out=block.dense)
        sums += contributions @ weights, contributions**2 @ weights
    return sums
