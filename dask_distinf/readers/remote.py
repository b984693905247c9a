"""A remote Parquet file of which only the requested column chunks are downloaded, concurrently.

An fsspec file reads far ahead, and so downloads the columns between the requested ones. Without read-ahead, Arrow
would request one chunk after another.
"""

import bisect
import io
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.utils import merge_offset_ranges

from dask_distinf.storage.files import Location

_REQUEST_COST_BYTES = 2**20  # Downloading this much takes about as long as one more request.
_MAX_RANGE_BYTES = 2**23


class RemoteFile(io.RawIOBase):
    """A read-only file that serves reads from prefetched ranges, and any other read by one request.

    Parameters
    ----------
    location : Location
    size : int
        The file's size in bytes. A file of up to 1 MiB is downloaded immediately.
    """

    def __init__(self, location: Location, size: int) -> None:
        self._location = location
        self._size = size
        self._position = 0
        self._starts: list[int] = []
        self._buffers: list[memoryview] = []
        self._content: memoryview | None = None
        if size <= _REQUEST_COST_BYTES:
            (self._content,) = self._fetch_ranges([0], [size])

    def prefetch(self, chunks: Iterable[pq.ColumnChunkMetaData]) -> None:
        """Download column chunks, replacing those of an earlier call.

        Parameters
        ----------
        chunks : iterable of pyarrow.parquet.ColumnChunkMetaData
        """
        if self._content is not None:
            return
        chunks = list(chunks)
        starts = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks]
        ends = [start + chunk.total_compressed_size for start, chunk in zip(starts, chunks, strict=True)]
        _, starts, ends = merge_offset_ranges(
            [""] * len(starts), starts, ends, max_gap=_REQUEST_COST_BYTES, max_block=_MAX_RANGE_BYTES
        )
        self._starts = starts
        self._buffers = self._fetch_ranges(starts, ends)

    def read(self, size: int) -> memoryview:  # type: ignore[override]
        """Return up to `size` bytes as a view, which Arrow does not copy."""
        start = self._position
        end = min(start + size, self._size)
        self._position = end
        index = bisect.bisect(self._starts, start) - 1
        if index >= 0 and end <= self._starts[index] + len(self._buffers[index]):
            return self._buffers[index][start - self._starts[index] : end - self._starts[index]]
        return self._fetch_ranges([start], [end])[0]

    def readable(self) -> bool:
        """Return True."""
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Move to `offset` bytes from the start, the current position or the end, and return the new position."""
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        return self._position

    def close(self) -> None:
        """Release the downloaded ranges."""
        self._starts = []
        self._buffers = []
        self._content = None
        super().close()

    def _fetch_ranges(self, starts: list[int], ends: list[int]) -> list[memoryview]:
        if self._content is not None:
            return [self._content[start:end] for start, end in zip(starts, ends, strict=True)]
        responses = self._location.fs.cat_ranges([self._location.path] * len(starts), starts, ends)
        if any(starts) and any(isinstance(response, ValueError) for response in responses):
            (self._content,) = self._fetch_ranges([0], [self._size])  # An HTTP server that ignores Range headers.
            return self._fetch_ranges(starts, ends)
        for response, start, end in zip(responses, starts, ends, strict=True):
            if isinstance(response, Exception):
                raise response
            if len(response) != end - start:
                raise pa.ArrowInvalid(f"requested {end - start:,} bytes but received {len(response):,}")
        return [memoryview(response) for response in responses]
