"""Cai and Wei's localize-and-refine code for Gaussian means in [0, 1] whose variances are known.

Every bit is a square wave of one partition's mean. The first bits for a coordinate are its Gray code, from whichever
partitions: an error in one happens only near an edge, and moves the answer to the next cell. Further bits are waves a
few standard deviations long, at evenly distributed phases. The decoder takes the likelihood of all bits near the Gray
cell.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

Array = NDArray[Any]

_GOLDEN_RATIO = (np.sqrt(5) - 1) / 2
_MAX_REFINING_BITS = (
    7  # Refining bits of one coordinate from one partition; the last is a wave of half a deviation or less.
)


@dataclass(frozen=True)
class GrayCode:
    """`bits` from each partition for `size` coordinates. `std_errors` are those of the partitions' means."""

    std_errors: Array
    bits: int
    size: int

    @cached_property
    def _ranks(self) -> Array:
        """The partitions with the smallest errors come first, and send the Gray bits."""
        return self.std_errors.argsort(kind="stable").argsort()

    @cached_property
    def _gray_std_error(self) -> float:
        """The largest error of a partition that may send a Gray bit."""
        ordered = np.sort(self.std_errors)
        return float(ordered[min(int(max(-np.log2(ordered[0]), 0)) * self.size // self.bits, len(ordered) - 1)])

    @cached_property
    def _depth(self) -> int:
        return int(np.clip(-np.log2(self._gray_std_error), 0, 48))

    def _make_waves(self, partition: int) -> tuple[Array, Array, Array, Array]:
        """Return the coordinate, the index in that coordinate, the half period and the phase of each bit."""
        rank = self._ranks[partition]
        offsets = np.arange(min(self.bits, (self._depth + _MAX_REFINING_BITS) * self.size))
        indices, coordinates = np.divmod(rank * self.bits + offsets, self.size)
        first = np.maximum(indices - offsets // self.size, self._depth)  # Where this partition's refinement starts.
        round_index = (first - self._depth) // max(self.bits // self.size, 1)
        # Long waves prevent gross errors, and short ones add precision.
        longest = np.where(
            (round_index < 8) | (round_index % 4 == 0),
            16 * max(self._gray_std_error, self.std_errors[partition]),
            4 * self.std_errors[partition],
        )
        is_gray = indices < self._depth
        half_periods = np.where(
            is_gray, 0.5 ** np.minimum(indices, 48), longest * 0.5 ** np.maximum(indices - first, 0)
        )
        phases = np.where(is_gray, half_periods / 2, (round_index * _GOLDEN_RATIO % 1) * longest + half_periods / 2)
        is_sent = indices - first < _MAX_REFINING_BITS
        return coordinates[is_sent], indices[is_sent], half_periods[is_sent], phases[is_sent]

    def encode(self, partition: int, means: Array) -> bytes:
        coordinates, _, half_periods, phases = self._make_waves(partition)
        return np.packbits(np.floor((means[coordinates] + phases) / half_periods) % 2 > 0).tobytes()

    def decode(self, messages: list[bytes], z: float) -> Array:
        """Return for each coordinate the estimate, its standard error, and its interval at the critical value `z`."""
        parts = []
        for partition, message in enumerate(messages):
            waves = self._make_waves(partition)
            bits = np.unpackbits(np.frombuffer(message, dtype=np.uint8), count=len(waves[0]))
            parts.append(np.array([*waves, bits, np.full(len(bits), partition)]))
        table = np.concatenate(parts, axis=1)
        table = table[:, np.lexsort((table[1], table[0]))]
        edges = table[0].searchsorted(np.arange(1, self.size))
        return np.array([self._estimate_coordinate(columns[2:], z) for columns in np.split(table, edges, axis=1)]).T

    def _estimate_coordinate(self, waves: Array, z: float) -> list[float]:
        half_periods, phases, bits, senders = waves
        digits = np.bitwise_xor.accumulate(bits[: self._depth].astype(int))
        start = digits @ 0.5 ** np.arange(1, len(digits) + 1)
        width = 0.5 ** len(digits)
        low = max(start - 8 * self._gray_std_error, 0)
        high = min(start + width + 8 * self._gray_std_error, 1)
        grid = np.linspace(low, high, int(np.clip(64 * np.sqrt(len(self.std_errors)), 256, 4096)))
        logs = np.zeros(len(grid))
        for partition in np.unique(senders):
            mask = senders == partition
            std_error = self.std_errors[int(partition)]
            logs += np.log(_compute_probability(half_periods[mask], phases[mask], bits[mask], grid, std_error) + 1e-15)
        weights = np.exp(logs - logs.max())
        weights /= weights.sum()
        estimate = weights @ grid
        step = grid[1] - grid[0]
        cumulative = weights.cumsum()
        # The likelihood interval is too short where few bits leave the likelihood flat on top. So it is joined to
        # the one that leaves out equal masses, whose coverage over all means is exact.
        inside = grid[(logs >= logs.max() - z * z / 2) | ((cumulative > ndtr(-z)) & (cumulative - weights < ndtr(z)))]
        error = np.sqrt(weights @ (grid - estimate) ** 2)
        return [estimate, error, max(inside[0] - step, 0), min(inside[-1] + step, 1)]


def _compute_probability(half_periods: Array, phases: Array, bits: Array, means: Array, std_error: float) -> Array:
    """Return the probability of `bits` from one Gaussian draw, for each of `means`."""
    starts = np.array([means[0] - 7 * std_error])
    stops = np.array([means[-1] + 7 * std_error])
    for half, phase, bit in zip(half_periods, phases, bits, strict=True):
        if not len(starts):
            break
        first = np.floor((starts[0] + phase) / half)
        cells = np.arange(first + (first - bit) % 2, (stops[-1] + phase) / half, 2) * half - phase
        lower = np.maximum.outer(starts, cells)
        upper = np.minimum.outer(stops, cells + half)
        starts = lower[lower < upper]
        stops = upper[lower < upper]
    return (ndtr((stops[:, None] - means) / std_error) - ndtr((starts[:, None] - means) / std_error)).sum(axis=0)
