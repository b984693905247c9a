"""Linear systems whose matrix is symmetric and positive semi-definite."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack, pinvh

Array = NDArray[Any]

_MIN_PIVOT = 1e-7
_JITTER = 1e-12


def factorize_psd(matrix: Array, min_pivot: float = _MIN_PIVOT) -> Array | None:
    """Return the lower Cholesky factor of `matrix`, or None if it has no factor whose diagonal reaches `min_pivot`."""
    factor, failed = lapack.dpotrf(matrix.T, lower=True)
    return None if failed or factor.diagonal().min(initial=np.inf) < min_pivot else factor


def solve_factorized(factor: Array, right_side: Array) -> Array:
    """Return the solution of ``factor @ factor.T @ x = right_side``."""
    return lapack.dpotrs(factor, right_side, lower=True)[0] if right_side.size else np.zeros(right_side.shape)


def solve_psd(matrix: Array, right_side: Array) -> Array:
    """Return the solution of ``matrix @ x = right_side``, for a vector or a matrix, whatever the columns' units.

    If `matrix` is singular and `right_side` is outside its range, the result is a long step along the null space.
    """
    scale = 1 / np.sqrt(np.maximum(matrix.diagonal(), 1e-300))
    scaled = matrix * scale * scale[:, None]
    row_scale = scale if right_side.ndim == 1 else scale[:, None]
    factor = factorize_psd(scaled, min_pivot=0.0)
    if factor is None:
        return row_scale * np.linalg.solve(scaled + _JITTER * np.eye(len(scale)), right_side * row_scale)
    return row_scale * solve_factorized(factor, right_side * row_scale)


def invert_psd(matrix: Array) -> Array:
    """Return the inverse of the cross-products of unit-norm columns, or their pseudo-inverse if they are singular."""
    if not len(matrix):
        return matrix
    factor = factorize_psd(matrix)
    if factor is None:
        return pinvh(matrix, atol=_JITTER, rtol=_JITTER)
    root, _ = lapack.dtrtri(factor, lower=True)
    return root.T @ root
