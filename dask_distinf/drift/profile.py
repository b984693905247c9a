"""`TableProfile`: mergeable statistics of each column in each batch, from one pass."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from dask_distinf.errors import DataError, LimitError
from dask_distinf.storage.saved import Ints, PackedFloats, Saveable, saved_keys
from dask_distinf.summaries.batches import floor_to_batches
from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.histogram import CODE_BITS, summarize_segments
from dask_distinf.summaries.moments_request import assign_cells
from dask_distinf.summaries.table import Table, argsort_codes
from dask_distinf.summaries.terms import MAX_LEVELS, Label, get_indices

MAX_BATCHES = 10_000

# Only the null rate is known of an "other" column: a time, a nested value, or text with over MAX_LEVELS values.
type ProfileKind = Literal["numbers", "vectors", "text", "other"]
type BatchKey = tuple[Label | None, Label | None]  # A period and a batch.

_NO_BINS = np.zeros(0, dtype=np.int64)


@saved_keys("kind", "counts", "means", "squares", "bin_keys", "bin_counts", "levels")
@dataclass(frozen=True, eq=False)
class ColumnProfile:
    """One column's non-null values, with an entry or a row for each batch.

    `means` and the centered `squares` have a column for each entry of a vector. A bin's key is
    ``batch << CODE_BITS | code``, where the code is that of a histogram bin or an index into `levels`.
    """

    kind: ProfileKind
    counts: Ints
    means: PackedFloats
    squares: PackedFloats
    bin_keys: Ints
    bin_counts: Ints
    levels: tuple[Label, ...] = ()

    @classmethod
    def from_counts(cls, counts: Array) -> ColumnProfile:
        no_moments = np.zeros((len(counts), 0))
        return cls("other", counts, no_moments, no_moments, _NO_BINS, _NO_BINS)

    def split_bin_keys(self) -> tuple[Array, Array]:
        """Return the batch index and the code of each bin."""
        return self.bin_keys >> CODE_BITS, self.bin_keys & ((1 << CODE_BITS) - 1)


@saved_keys("keys", "row_counts", "columns")
@dataclass(frozen=True, eq=False)
class TableProfile(Saveable):
    """The row count and the profile of each column for each of the batches `keys`."""

    keys: tuple[BatchKey, ...]
    row_counts: Ints
    columns: dict[str, ColumnProfile]


def profile_table(table: Table, columns: Sequence[str], by: str, batch: str, day_start: datetime.time) -> TableProfile:
    """Return the profile of one partition."""
    cells, keys = assign_cells(floor_to_batches(table, batch, day_start), [by, batch]) if len(table) else (_NO_BINS, [])
    _check_batch_count(len(keys))
    row_counts = np.bincount(cells, minlength=len(keys))
    if (np.diff(cells) < 0).any():
        table = table.take(argsort_codes(cells, len(keys)))
    bounds = np.concatenate([[0], row_counts.cumsum()])
    profiles = {name: _profile_column(table, name, bounds) for name in columns}
    return TableProfile(tuple((key[0], key[1]) for key in keys), row_counts, profiles)


def _check_batch_count(count: int) -> None:
    if count > MAX_BATCHES:
        raise LimitError(f"There are over {MAX_BATCHES:,} batches. Pass a coarser column as batch, such as a date.")


def _profile_column(table: Table, name: str, bounds: Array) -> ColumnProfile:
    kind = table.get_kind(name)
    if kind == "numbers":
        values = np.require(table.get_numbers(name), np.float64, "C").view()
        values.flags.writeable = False  # As Arrow's arrays are, so that the kernel is compiled once.
        moments, keys, counts = summarize_segments(values, bounds)
        return ColumnProfile(kind, moments[:, 0].astype(np.int64), moments[:, 1:2], moments[:, 2:], keys, counts)
    if kind == "vectors" and table.get_arrow(name).null_count < len(table):
        return _profile_vectors(table.get_numbers(name), bounds)
    if kind == "text" and len((levels := table.get_levels(name)).labels) <= MAX_LEVELS:
        segments = np.split(levels.codes + 1, bounds[1:-1])[: len(bounds) - 1]
        frequencies = np.zeros((len(segments), len(levels.labels)), dtype=np.int64)
        for k, codes in enumerate(segments):
            frequencies[k] = np.bincount(codes, minlength=len(levels.labels) + 1)[1:]
        batches, level_indices = frequencies.nonzero()
        return replace(
            ColumnProfile.from_counts(frequencies.sum(axis=1)),
            kind="text",
            bin_keys=batches << CODE_BITS | level_indices,
            bin_counts=frequencies[batches, level_indices],
            levels=tuple(levels.labels),
        )
    cumulative_counts = np.concatenate([[0], np.cumsum(table.get_arrow(name).is_valid())])
    return ColumnProfile.from_counts(np.diff(cumulative_counts[bounds]).astype(np.int64))


def _profile_vectors(vectors: Array, bounds: Array) -> ColumnProfile:
    counts = np.zeros(len(bounds) - 1, dtype=np.int64)
    means = np.zeros((len(counts), vectors.shape[1]))
    squares = np.zeros_like(means)
    for k, segment in enumerate(np.split(vectors, bounds[1:-1])):
        is_complete = np.isfinite(segment).all(axis=1)
        if is_complete.any():
            complete = segment if is_complete.all() else segment[is_complete]
            counts[k] = len(complete)
            means[k] = complete.mean(axis=0, dtype=np.float64)
            squares[k] = complete.var(axis=0, dtype=np.float64) * len(complete)
    return ColumnProfile("vectors", counts, means, squares, _NO_BINS, _NO_BINS)


def merge_profiles(profiles: Sequence[TableProfile]) -> TableProfile:
    """Return the profile of the rows of all `profiles`."""
    keys = tuple(dict.fromkeys(key for profile in profiles for key in profile.keys))
    _check_batch_count(len(keys))
    indices = [get_indices(profile.keys, keys) for profile in profiles]
    row_counts = np.zeros(len(keys), dtype=np.int64)
    for profile, batch_indices in zip(profiles, indices, strict=True):
        row_counts[batch_indices] += profile.row_counts
    columns = {
        name: _merge_columns(name, [profile.columns[name] for profile in profiles], indices, len(keys))
        for name in profiles[0].columns
    }
    return TableProfile(keys, row_counts, columns)


def _merge_columns(name: str, parts: list[ColumnProfile], indices: list[Array], batch_count: int) -> ColumnProfile:
    """`indices[i]` has the merged index of each batch of `parts[i]`. A part of nulls only fits any kind."""
    nonempty = [(part, batches) for part, batches in zip(parts, indices, strict=True) if part.counts.any()]
    kinds = {part.kind for part, _ in nonempty}
    widths = {part.means.shape[1] for part, _ in nonempty}
    if len(widths) > 1 or (len(kinds) > 1 and kinds != {"text", "other"}):
        raise DataError(f"Column {name!r} has different types or vector lengths in different partitions.")
    levels = tuple(dict.fromkeys(level for part, _ in nonempty for level in part.levels))
    counts = np.zeros(batch_count, dtype=np.int64)
    means = np.zeros((batch_count, max(widths, default=0)))
    squares = np.zeros_like(means)
    bin_keys = []
    for part, batches in nonempty:
        counts[batches] += part.counts
        fractions = (part.counts / np.maximum(counts[batches], 1))[:, None]
        differences = part.means - means[batches]
        means[batches] += fractions * differences
        squares[batches] += part.squares + part.counts[:, None] * (1 - fractions) * differences**2
        bin_batches, codes = part.split_bin_keys()
        bin_keys.append(
            batches[bin_batches] << CODE_BITS | (get_indices(part.levels, levels)[codes] if part.levels else codes)
        )
    if not kinds or "other" in kinds or len(levels) > MAX_LEVELS:
        return ColumnProfile.from_counts(counts)
    keys, inverse = np.unique(np.concatenate(bin_keys), return_inverse=True)
    bin_counts = np.bincount(inverse, np.concatenate([part.bin_counts for part, _ in nonempty])).astype(np.int64)
    return ColumnProfile(kinds.pop(), counts, means, squares, keys, bin_counts, levels)
