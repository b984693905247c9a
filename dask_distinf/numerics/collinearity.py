"""Finding duplicate and linearly dependent columns."""

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack, solve_triangular

# A column is redundant if others leave less than this fraction of its variance unexplained.
_VARIANCE_TOLERANCE = 1e-12
# Columns this close in every fingerprint have a correlation within about 1e-11 of one.
_FINGERPRINT_TOLERANCE = 4e-6


def find_first_duplicates(correlation: NDArray[np.float64]) -> NDArray[np.intp]:
    """Return, for each column, the first column that equals it up to scale and sign, which may be itself."""
    return (np.abs(correlation) > 1 - _VARIANCE_TOLERANCE).argmax(axis=0)


def find_first_matches(fingerprints: NDArray[np.float64]) -> NDArray[np.intp]:
    """Return what `find_first_duplicates` does, without comparing all pairs.

    Row j of `fingerprints` has the products of the unit-norm column j with a few random vectors. The columns are split
    into groups wherever consecutive sorted fingerprints differ by more than rounding.
    """
    groups = np.zeros(len(fingerprints), dtype=np.intp)
    for values in [*np.abs(fingerprints).T] * 2:
        order = np.lexsort((values, groups))
        starts_group = np.diff(groups[order], prepend=-1) != 0
        groups[order] = (starts_group | (np.diff(values[order], prepend=0) > _FINGERPRINT_TOLERANCE)).cumsum()
    _, first_indices, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    return first_indices[group_indices]


def find_dependent_columns(correlation: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return the mask of the columns that are linear combinations of earlier independent ones."""
    column_count = len(correlation)
    is_dependent = np.zeros(column_count, dtype=bool)
    factor, has_failed = lapack.dpotrf(correlation, lower=True)
    if not has_failed and factor.diagonal().min(initial=1) > 1e-3:
        return is_dependent
    factor = np.eye(column_count)
    for j in range(column_count):
        leading = np.asfortranarray(factor[:j, :j])
        products = np.where(is_dependent[:j], 0, correlation[j, :j])
        row = solve_triangular(leading, products, lower=True, check_finite=False)
        slopes = solve_triangular(leading, row, lower=True, trans="T", check_finite=False)
        unexplained = correlation[j, j] - row @ row
        if unexplained > _VARIANCE_TOLERANCE * (1 + slopes @ slopes):  # Rounding error grows with the slopes.
            factor[j, :j] = row
            factor[j, j] = np.sqrt(unexplained)
        else:
            is_dependent[j] = True
    return is_dependent
