"""Histograms on fixed bins, which merge exactly whatever the data's range.

A bin is a range of float64 values that share their sign, their exponent and the leading bits of their mantissa. So
its relative width is under 1%, and the integers up to 256 have separate bins.
"""

import numpy as np
from numba import njit

from dask_distinf.summaries.blocks import Array

_MANTISSA_BITS = 7
_SHIFT = 52 - _MANTISSA_BITS
CODE_BITS = 64 - _SHIFT
_ZERO_CODE = 1 << (CODE_BITS - 1)


@njit(cache=True, nogil=True)
def summarize_segments(values: Array, bounds: Array) -> tuple[Array, Array, Array]:
    """Summarize the finite values of each segment ``values[bounds[k]:bounds[k + 1]]``.

    Returns a row for each segment of its count, mean and centered sum of squares; the keys
    ``k << CODE_BITS | code`` of the occupied bins; and their counts. Codes increase with the values.
    """
    bits = values.view(np.int64)
    moments = np.zeros((len(bounds) - 1, 3))
    bin_counts = np.zeros(1 << CODE_BITS, dtype=np.int32)
    keys = np.empty(len(values), dtype=np.int64)
    counts = np.empty(len(values), dtype=np.int64)
    size = 0
    for k in range(len(bounds) - 1):
        start = size
        count = 0
        origin = total = squares = 0.0
        for i in range(bounds[k], bounds[k + 1]):
            if not np.isfinite(values[i]):
                continue
            if count == 0:
                origin = values[i]  # Sums about the first value stay small, and are zero for a constant.
            count += 1
            total += values[i] - origin
            squares += (values[i] - origin) ** 2
            magnitude = (bits[i] >> _SHIFT) & (_ZERO_CODE - 1)
            code = _ZERO_CODE + magnitude * (1 | (bits[i] >> 63))
            if bin_counts[code] == 0:
                keys[size] = code
                size += 1
            bin_counts[code] += 1
        if count:
            moments[k, 0] = count
            moments[k, 1] = origin + total / count
            moments[k, 2] = max(squares - total**2 / count, 0.0)
        for j in range(start, size):
            counts[j] = bin_counts[keys[j]]
            bin_counts[keys[j]] = 0
            keys[j] |= k << CODE_BITS
    return moments, keys[:size].copy(), counts[:size].copy()


def decode_bins(codes: Array) -> Array:
    """Return the value nearest to zero in each bin."""
    offsets = codes.astype(np.int64) - _ZERO_CODE
    return np.sign(offsets) * (np.abs(offsets) << _SHIFT).view(np.float64)
