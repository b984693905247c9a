"""Sorted rows, their sums over ranges of x, and the isotonic fit to either."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import isotonic_regression

from dask_distinf.errors import LimitError
from dask_distinf.summaries.blocks import Array

MAX_LEVELS = 100_000
_POWER_COUNT = 5


@dataclass(frozen=True, kw_only=True)
class Segments:
    """Ranges of x in increasing order, with the sums of their rows.

    Attributes
    ----------
    low, high : array
        The smallest and the largest x of each segment.
    low_sizes, high_sizes : array
        The number of observations whose x is `low`, and of those whose x is `high`.
    sums : array
        Row k has the sums of w * y^k, for k from 0 to 4.
    sampling_sums : array
        With sampling weights: the sums of w^2 * y^k for k from 0 to 4, then those of w^3 and w^4, then the number of
        rows. Otherwise it has no rows.
    """

    low: Array
    high: Array
    low_sizes: Array
    high_sizes: Array
    sums: Array
    sampling_sums: Array

    @classmethod
    def concatenate(cls, parts: Sequence[Segments]) -> Segments:
        """Return the segments of all `parts`, sorted by `low`."""
        joined = cls(**{name: np.hstack([getattr(part, name) for part in parts]) for name in vars(parts[0])})
        return joined.take(joined.low.argsort(kind="stable"))

    @property
    def sizes(self) -> Array:
        return self.sums[0]

    @property
    def observation_counts(self) -> Array:
        return self.sampling_sums[-1] if len(self.sampling_sums) else self.sizes

    @property
    def totals(self) -> Array:
        return self.sums[1]

    def take(self, indices: Array | slice) -> Segments:
        """Return some of the segments."""
        return Segments(**{name: values[..., indices] for name, values in vars(self).items()})

    def merge(self, starts: Array) -> Segments:
        """Return one segment for the segments from each of `starts` up to the next."""
        lengths = np.diff(starts, append=len(self.low))
        low = np.minimum.reduceat(self.low, starts)
        high = np.maximum.reduceat(self.high, starts)
        return Segments(
            low=low,
            high=high,
            low_sizes=np.add.reduceat(self.low_sizes * (self.low == low.repeat(lengths)), starts),
            high_sizes=np.add.reduceat(self.high_sizes * (self.high == high.repeat(lengths)), starts),
            sums=np.add.reduceat(self.sums, starts, axis=1),
            sampling_sums=np.add.reduceat(self.sampling_sums, starts, axis=1),
        )


@dataclass(frozen=True)
class Points:
    """Single rows. Once sorted by x, they have the interface of `Segments` in a fraction of the bytes."""

    x: Array
    y: Array
    weights: Array | None = None
    is_sampling: bool = False  # Whether a row is one observation, whatever its weight.

    @property
    def low(self) -> Array:
        return self.x

    @property
    def sizes(self) -> Array:
        return np.ones(len(self.y)) if self.weights is None else self.weights

    @property
    def totals(self) -> Array:
        return self.y if self.weights is None else self.weights * self.y

    def take(self, indices: Array | slice) -> Points:
        """Return some of the rows."""
        weights = None if self.weights is None else self.weights[indices]
        return Points(self.x[indices], self.y[indices], weights, self.is_sampling)

    def sort_by_x(self) -> Points:
        """Return the rows in increasing order of x."""
        if (self.x[1:] >= self.x[:-1]).all():
            return self
        order, sorted_keys = _sort_by_leading_bits(self.x)
        x = self.x.take(order)
        if (x[1:] < x[:-1]).any():
            is_repeated = sorted_keys[1:] == sorted_keys[:-1]
            collisions = np.flatnonzero(np.append(is_repeated, False) | np.append(False, is_repeated))
            sources = collisions[x[collisions].argsort()]
            x[collisions] = x[sources]
            order[collisions] = order[sources]
        return Points(
            x, self.y.take(order), None if self.weights is None else self.weights.take(order), self.is_sampling
        )

    def merge(self, starts: Array) -> Segments:
        """Return a segment for the rows from each of `starts` up to the next. Equal x must not be separated."""
        stops = np.append(starts[1:], len(self.x))
        sums = np.empty((_POWER_COUNT, len(starts)))
        sums[0] = stops - starts if self.weights is None else np.add.reduceat(self.weights, starts)
        terms = self.totals
        for power in range(1, _POWER_COUNT):
            terms = terms * self.y if power > 1 else terms
            sums[power] = np.add.reduceat(terms, starts)
        low = self.x[starts]
        high = self.x[stops - 1]
        sampling_sums = np.empty((0, len(starts)))
        if self.is_sampling:
            exponents = [*((2, power) for power in range(_POWER_COUNT)), (3, 0), (4, 0), (0, 0)]
            sampling_sums = np.array(
                [
                    np.add.reduceat(self.sizes**weight_power * self.y**y_power, starts)
                    for weight_power, y_power in exponents
                ]
            )
        return Segments(
            low=low,
            high=high,
            low_sizes=self._count_observations(low),
            high_sizes=self._count_observations(high),
            sums=sums,
            sampling_sums=sampling_sums,
        )

    def _count_observations(self, values: Array) -> Array:
        """Return the number of observations whose x equals each of `values`."""
        bounds = np.array([self.x.searchsorted(values, side) for side in ("left", "right")])
        if self.weights is not None and not self.is_sampling:
            bounds = np.cumulative_sum(self.weights, include_initial=True)[bounds]
        return (bounds[1] - bounds[0]).astype(float)


def _sort_by_leading_bits(values: Array) -> tuple[Array, Array]:
    """Return the indices that sort the finite float64 `values` by their leading bits, and those bits in order.

    Sorting integers is several times faster than `argsort`, so each index is stored in the low bits of its key.
    """
    index_bits = len(values).bit_length()
    bits = values.view(np.int64)
    signed_keys = bits >> 63
    signed_keys &= np.iinfo(np.int64).max
    signed_keys ^= bits  # The bit patterns of negative numbers are in reverse order.
    signed_keys -= signed_keys.min()
    keys = signed_keys.view(np.uint64)
    dropped_bits = max(int(keys.max()).bit_length() + index_bits - 64, 0)
    keys >>= dropped_bits
    keys <<= index_bits
    keys |= np.arange(len(values), dtype=np.uint64)
    keys.sort()
    order = (keys & (2**index_bits - 1)).view(np.int64)
    keys >>= index_bits
    return order, keys


def find_value_starts(values: Array) -> Array:
    """Return the index at which each run of equal `values` starts."""
    return np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))


def fit_levels(parts: Sequence[Points | Segments]) -> Segments:
    """Return the levels of the increasing fit to sorted, nonempty `parts`.

    Only a segment with a single x may overlap another part.
    """
    edges = _find_level_edges(parts)
    if len(edges) > MAX_LEVELS:
        raise LimitError(
            f"The isotonic fit has over {MAX_LEVELS:,} levels: the target follows the feature almost without noise. "
            "Round the feature."
        )
    joined = Segments.concatenate(
        [part.merge(np.unique(part.low.searchsorted(edges[edges <= part.low[-1]]))) for part in parts]
    )
    return joined.merge(joined.low.searchsorted(edges))


def _find_level_edges(parts: Sequence[Points | Segments]) -> Array:
    """Return the smallest x of each level of the fit. Levels that differ only by rounding errors are merged."""
    x = parts[0].low
    sizes = parts[0].sizes
    totals = parts[0].totals
    if len(parts) > 1:
        x = np.concatenate([part.low for part in parts])
        order = x.argsort(kind="stable")  # This algorithm merges the sorted parts.
        x = x[order]
        sizes = np.concatenate([part.sizes for part in parts])[order]
        totals = np.concatenate([part.totals for part in parts])[order]
    if (x[1:] == x[:-1]).any():
        starts = find_value_starts(x)
        x = x[starts]
        sizes = np.add.reduceat(sizes, starts)
        totals = np.add.reduceat(totals, starts)
    means = totals / sizes
    fit = isotonic_regression(means, weights=sizes)
    starts = fit.blocks[:-1]
    rounding_error = 1e-13 * max(means.max(), -means.min())
    return x[starts[np.diff(fit.x[starts], prepend=-np.inf) > rounding_error]]
