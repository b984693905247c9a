"""The first round under a budget: each partition sends its row counts in a few bytes."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dask_distinf.engine.dataset import Dataset
from dask_distinf.engine.reduction import Reduction
from dask_distinf.errors import DataError
from dask_distinf.means.hypothesis import MeanHypothesis
from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.column_moments import ColumnMoments
from dask_distinf.summaries.column_pass import compute_column_moments
from dask_distinf.summaries.row_counts import RowCounts
from dask_distinf.summaries.table import Table
from dask_distinf.summaries.terms import Label


class PackedMessage(NamedTuple):
    """Packed bytes and their decoder, which is not counted: it holds only what the coordinator knows anyway."""

    payload: bytes
    decode: Callable[[bytes], Any]


def decode_message(message: PackedMessage | None) -> Any:
    return None if message is None else message.decode(message.payload)


@dataclass(frozen=True)
class PartitionCounts:
    """Each partition's complete rows by group, and the index and moments of the largest partition."""

    sizes: dict[int, dict[Label | None, int]]
    tally: RowCounts
    coordinator: int
    coordinator_moments: ColumnMoments

    def __add__(self, other: PartitionCounts) -> PartitionCounts:
        larger = other if other.coordinator_moments.n > self.coordinator_moments.n else self
        return replace(larger, sizes=self.sizes | other.sizes, tally=self.tally + other.tally)

    @property
    def labels(self) -> tuple[Label | None, ...]:
        return tuple(sorted({label for sizes in self.sizes.values() for label in sizes}))  # type: ignore[type-var]

    @property
    def counts(self) -> Array:
        """The row counts, of shape (partitions, groups)."""
        labels = self.labels
        return np.array([[self.sizes[k].get(label, 0) for label in labels] for k in sorted(self.sizes)], dtype=float)


def _encode_varints(numbers: Sequence[int]) -> Iterator[int]:
    for number in numbers:
        while number > 127:
            yield number & 127 | 128
            number >>= 7
        yield number


def _decode_varints(payload: bytes) -> Iterator[int]:
    number = shift = 0
    for byte in payload:
        number |= (byte & 127) << shift
        shift += 7
        if byte < 128:
            yield number
            number = shift = 0


def _encode_counts(hypothesis: MeanHypothesis, byte_budget: int, table: Table) -> PackedMessage:
    moments = compute_column_moments(table, hypothesis.columns, hypothesis.by)
    if text_columns := [term.column for term in moments.terms if term.level is not None]:
        raise DataError(
            f"Column {text_columns[0]!r} holds text, whose levels budget_bits does not cover. Pass its indicators."
        )
    header = b"" if hypothesis.by is None else json.dumps(moments.labels, separators=(",", ":"))[1:-1].encode() + b"\n"
    sizes = moments.sizes.astype(int).tolist() or [0] * (hypothesis.by is None)
    left_out = [moments.tally.left_out] if moments.tally.left_out else []
    missing = [
        number
        for name, count in moments.tally.missing.items()
        for number in (hypothesis.input_columns.index(name), count)
    ]
    if 4 * len(bytes(_encode_varints(missing))) > byte_budget:
        missing = []
    payload = header + bytes(_encode_varints([*sizes, *left_out, *missing]))
    return PackedMessage(payload, partial(_decode_counts, hypothesis, table.partition_index, moments))


def _decode_counts(
    hypothesis: MeanHypothesis, partition: int, moments: ColumnMoments, payload: bytes
) -> PartitionCounts:
    labels: list[Label | None] = [None]
    if hypothesis.by is not None:
        header, payload = payload.split(b"\n", 1)
        labels = json.loads(b"[" + header + b"]")
    numbers = list(_decode_varints(payload))
    sizes = numbers[: len(labels)]
    left_out, *pairs = numbers[len(labels) :] or [0]
    missing = {hypothesis.input_columns[j]: count for j, count in zip(pairs[::2], pairs[1::2], strict=True)}
    if left_out and not missing:
        missing = {"(columns too many to send)": left_out}
    group_sizes = {label: size for label, size in zip(labels, sizes, strict=True) if size}
    return PartitionCounts({partition: group_sizes}, RowCounts(sum(sizes), left_out, missing), partition, moments)


def count_partition_rows(dataset: Dataset, hypothesis: MeanHypothesis) -> PartitionCounts:
    """Return the row counts, from one round of a few bytes."""
    map_partition = partial(_encode_counts, hypothesis, dataset.byte_limit.remaining_bytes)
    counts: PartitionCounts = dataset.run(Reduction(hypothesis.input_columns, map_partition, decode=decode_message))
    hypothesis.validate_groups(counts.tally, counts.labels, counts.counts.sum(axis=0))
    return counts
