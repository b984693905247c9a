"""Arrays for work on one block of rows, from Arrow's memory pool, which retains freed memory.

Dask starts its workers with MALLOC_TRIM_THRESHOLD_ set. Each large NumPy array is then mapped anew, and its page faults
cost more than the matrix product that fills it.
"""

import math
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]


def allocate_array(*shape: int, dtype: DTypeLike = np.float64) -> Array:
    """Return ``np.empty(shape, dtype)``."""
    return np.ndarray(shape, dtype, pa.allocate_buffer(np.dtype(dtype).itemsize * math.prod(shape)))


def multiply_matrices(left: Array, right: Array) -> Array:
    """Return ``left @ right``, where `left` is a vector or a matrix, and `right` a matrix."""
    return np.matmul(left, right, out=allocate_array(*left.shape[:-1], right.shape[1]))


def take_rows(matrix: Array, indices: Array) -> Array:
    """Return ``matrix[indices]``."""
    out = allocate_array(len(indices), matrix.shape[1])
    return matrix.take(indices, axis=0, out=out, mode="clip")  # The mode "raise" would copy twice.
