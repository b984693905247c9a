"""Vectors in a given number of bits, by subtractive dithering.

Sender and receiver draw the same uniform numbers. The sender adds one to each value before rounding, and the
receiver takes it off again. The error is then uniform, with mean zero and a known variance, whatever the values are.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_BOUND_BITS = 6
# The bounds to which a vector's largest value is rounded up: fine steps around one, and then ever coarser ones.
_BOUNDS = 2.0 ** np.concatenate([np.arange(40) / 2 - 6, 14 + np.arange(24) ** 2 * 0.9])
_OUTLIER_COUNTS = (0, 1, 3, 8)  # How many values may have their own bound.
_OUTLIER_BITS = 6  # The extra bits of such a value.
_MAX_VALUE_BITS = 24


class BitWriter:
    """Packs integers, each in its own number of bits."""

    def __init__(self) -> None:
        self._bits = [np.zeros(0, dtype=np.uint8)]

    def write(self, codes: Any, widths: Any) -> None:
        codes, widths = np.broadcast_arrays(np.atleast_1d(codes).astype(np.int64), widths)
        positions = np.arange(widths.max(initial=0))
        self._bits.append((codes[:, None] >> positions & 1)[positions < widths[:, None]].astype(np.uint8))

    def to_bytes(self) -> bytes:
        return np.packbits(np.concatenate(self._bits)).tobytes()


class BitReader:
    """Unpacks what a `BitWriter` packed."""

    def __init__(self, message: bytes) -> None:
        self._bits = np.unpackbits(np.frombuffer(message, dtype=np.uint8))

    def read(self, widths: Any) -> Array:
        widths = np.atleast_1d(widths)
        positions = np.arange(widths.max(initial=0))
        bits = np.zeros((len(widths), len(positions)), dtype=np.int64)
        bits[positions < widths[:, None]] = self._bits[: widths.sum()]
        self._bits = self._bits[widths.sum() :]
        return bits @ (1 << positions)


class DecodedVector(NamedTuple):
    """Unbiased values, and the variances of their errors, or bounds on them."""

    values: Array
    noise: Array


def count_header_bits(size: int) -> int:
    """Return the bits that a vector of `size` values costs in addition to the values."""
    return _BOUND_BITS + 2 * (size > 1)


def _encode_bounds(values: Any) -> Array:
    return _BOUNDS.searchsorted(np.abs(values)).clip(max=len(_BOUNDS) - 1)


def write_bound(writer: BitWriter, values: Array) -> None:
    """Write only an upper bound of `values`."""
    writer.write(_encode_bounds(values.max(initial=0)), _BOUND_BITS)


def read_bound(reader: BitReader) -> float:
    return float(_BOUNDS[reader.read(_BOUND_BITS)[0]])


def _count_value_bits(size: int, bits: int, outliers: int) -> int:
    """Return the bits that remain for the values."""
    return bits - count_header_bits(size) - outliers * (size.bit_length() + _BOUND_BITS + _OUTLIER_BITS)


def _allocate_bits(size: int, bits: int, outliers: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return each value's bits, and its probability of getting any. Remaining bits are assigned at random."""
    value_bits = _count_value_bits(size, bits, len(outliers))
    widths = np.minimum(value_bits // size + (rng.permutation(size) < value_bits % size), _MAX_VALUE_BITS)
    probabilities = np.full(size, min(value_bits / size, 1))
    widths[outliers] += _OUTLIER_BITS
    probabilities[outliers] = 1
    return widths, probabilities


def write_vector(writer: BitWriter, values: Array, bits: int, rng: np.random.Generator) -> None:
    """Write `values` in at most `bits`, which must exceed `count_header_bits`."""
    size = len(values)
    order = np.argsort(-np.abs(values), kind="stable")

    def estimate_error(choice: int) -> float:
        count = _OUTLIER_COUNTS[choice]
        mean_bits = _count_value_bits(size, bits, count) / size
        if count >= size or mean_bits <= 0:
            return np.inf
        bounds = _BOUNDS[_encode_bounds(values[order[: count + 1]])] / (2 ** np.clip(mean_bits, 1, _MAX_VALUE_BITS) - 1)
        return float(
            (size - count) * bounds[-1] ** 2 / min(mean_bits, 1) + np.sum((bounds[:-1] / 2**_OUTLIER_BITS) ** 2)
        )

    choice = min(range(len(_OUTLIER_COUNTS)), key=estimate_error)
    outliers = order[: _OUTLIER_COUNTS[choice]]
    codes = _encode_bounds(values[order[: len(outliers) + 1]])
    writer.write(choice, count_header_bits(size) - _BOUND_BITS)
    writer.write(outliers, size.bit_length())
    writer.write(codes, _BOUND_BITS)
    widths, _ = _allocate_bits(size, bits, outliers, rng)
    bounds, steps, dither = _make_grid(outliers, codes, widths, rng)
    writer.write(np.rint((values + bounds) / steps + dither).clip(0, 2**widths - 1), widths)


def read_vector(reader: BitReader, size: int, bits: int, rng: np.random.Generator) -> DecodedVector:
    """Return what `write_vector` wrote, given a generator in the same state.

    With less than a bit for each value, those that were sent are scaled up, so that all are unbiased.
    """
    count = _OUTLIER_COUNTS[reader.read(count_header_bits(size) - _BOUND_BITS)[0]]
    outliers = reader.read(np.full(count, size.bit_length()))
    codes = reader.read(np.full(count + 1, _BOUND_BITS))
    widths, probabilities = _allocate_bits(size, bits, outliers, rng)
    bounds, steps, dither = _make_grid(outliers, codes, widths, rng)
    values = ((reader.read(widths) - dither) * steps - bounds) * (widths > 0) / probabilities
    return DecodedVector(values, (steps**2 / 12 + (1 - probabilities) * bounds**2) / probabilities)


def _make_grid(outliers: Array, codes: Array, widths: Array, rng: np.random.Generator) -> tuple[Array, Array, Array]:
    bounds = np.full(len(widths), _BOUNDS[codes[-1]])
    bounds[outliers] = _BOUNDS[codes[:-1]]
    return bounds, 2 * bounds / np.maximum(2**widths - 1, 1), rng.uniform(-0.5, 0.5, len(widths))
