"""The Gram matrix G = X'X, of which solvers request parts: stored, implied by local rows, or computed on partitions."""

from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from dask_distinf.numerics.psd import factorize_psd, invert_psd, solve_factorized

Array = NDArray[Any]

# A product with fewer multiplications than this costs less than the conversion to a sparse matrix.
_MIN_SPARSE_OPERATIONS = 200_000


class Gram(Protocol):
    """A symmetric positive semi-definite p x p matrix G."""

    diagonal: Array

    def get_block(self, indices: Array) -> Array:
        """Return ``G[indices][:, indices]``."""

    def get_rows(self, indices: Array) -> Array:
        """Return ``G[indices]``."""

    def multiply(self, vectors: Array) -> Array:
        """Return ``vectors @ G``, for one vector or a matrix with a vector in each row. Zeros cost little."""


def to_csr(vectors: Array) -> csr_array:
    """Return `csr_array(vectors)`, without its slow two-dimensional search."""
    flat_indices = np.flatnonzero(vectors != 0)
    width = vectors.shape[1]
    row_starts = flat_indices.searchsorted(width * np.arange(len(vectors) + 1))
    return csr_array((vectors.ravel()[flat_indices], flat_indices % width, row_starts), vectors.shape)


def multiply_sparse(vectors: Array, matrix: Array) -> Array:
    """Return ``vectors @ matrix``, skipping the zeros of `vectors` if they are at least 95% of it."""
    if vectors.size * matrix.shape[1] < _MIN_SPARSE_OPERATIONS or 20 * np.count_nonzero(vectors) > vectors.size:
        return vectors @ matrix
    if vectors.ndim == 1:
        support = vectors.nonzero()[0]
        return vectors[support] @ matrix[support]
    return to_csr(vectors) @ matrix


class DenseGram:
    """A `Gram` that stores `matrix`."""

    def __init__(self, matrix: Array) -> None:
        self.matrix = np.ascontiguousarray(matrix)
        self.diagonal = self.matrix.diagonal()

    def get_block(self, indices: Array) -> Array:
        return self.matrix[indices[:, None], indices]

    def get_rows(self, indices: Array) -> Array:
        return self.matrix[indices]

    def multiply(self, vectors: Array) -> Array:
        return multiply_sparse(vectors, self.matrix)

    def solve(self, right_side: Array) -> Array:
        """Return the least-norm solution of ``G @ x = right_side``. The factorization is cached."""
        if self._factor is None:
            return self._pseudo_inverse @ right_side
        return solve_factorized(self._factor, right_side)

    @cached_property
    def _factor(self) -> Array | None:
        return factorize_psd(self.matrix)

    @cached_property
    def _pseudo_inverse(self) -> Array:
        return invert_psd(self.matrix)


class ImplicitGram:
    """The `Gram` of `features`, the p x n matrix X', for when the p x p matrix would not fit in memory."""

    def __init__(self, features: Array) -> None:
        self.features = np.ascontiguousarray(features)
        self.diagonal = np.einsum("ij,ij->i", features, features)

    def get_block(self, indices: Array) -> Array:
        features = self.features[indices]
        return features @ features.T

    def get_rows(self, indices: Array) -> Array:
        return self.features[indices] @ self.features.T

    def multiply(self, vectors: Array) -> Array:
        return multiply_sparse(vectors, self.features) @ self.features.T
