"""The directory that `predict` writes. Its earlier scores stay until the new ones are complete."""

import os
import posixpath
import re
import uuid
from collections.abc import Hashable
from dataclasses import dataclass, replace

from dask_distinf.errors import StorageError
from dask_distinf.readers.listing import listing_includes
from dask_distinf.readers.parquet import ParquetDataset
from dask_distinf.storage.files import Location

_SUCCESS_NAME = "_SUCCESS"
_OUTPUT_NAME = re.compile(rf"scored-\d+\.parquet|{_SUCCESS_NAME}|\.[^/]*\.tmp")


@dataclass(frozen=True)
class Destination:
    """A `directory` in which the files of one attempt, identified by `token`, are staged under hidden names."""

    directory: Location
    token: str

    def get_staged_file(self, index: int) -> Location:
        """Return where the scores of the partition `index` are written."""
        return self.directory / self._get_staged_name(index)

    def commit(self, partition_count: int, old_names: list[str]) -> None:
        """Replace the files `old_names` by the staged files. `_SUCCESS` is absent while the directory has both."""
        if set(map(self._get_staged_name, range(partition_count))) - set(self.directory.list_names()):
            raise StorageError(
                f"Some new scores are missing from {self.directory}, which is unchanged. Another process is writing "
                "there, or the workers do not share this file system."
            )
        new_names = [f"scored-{index:05d}.parquet" for index in range(partition_count)]
        self.directory.remove([_SUCCESS_NAME])
        self.directory.move_files({self._get_staged_name(index): name for index, name in enumerate(new_names)})
        self.directory.remove(set(old_names) - set(new_names))
        (self.directory / _SUCCESS_NAME).write(b"")

    def discard(self) -> None:
        """Delete the staged files."""
        self.directory.remove(name for name in self.directory.list_names() if name.startswith(f".{self.token}-"))

    def _get_staged_name(self, index: int) -> str:
        return f".{self.token}-{index:05d}.tmp"


def open_destination(directory: Location, source: ParquetDataset, overwrite: bool) -> tuple[Destination, list[str]]:
    """Return the destination and the names of its current files, if replacing them loses nothing but earlier scores."""
    directory = directory.resolve()
    root = source.reader.root
    overlap_error = StorageError(f"The destination {directory} and the input {root} must not lie inside each other.")
    if listing_includes(root.resolve(), directory / "scored-0.parquet") or listing_includes(directory, root.resolve()):
        raise overlap_error
    names = directory.list_names()
    for name in names:
        if not _OUTPUT_NAME.fullmatch(name):
            raise StorageError(f"The destination contains other files, such as {directory / name}.")
    identities = {identity for name in names for identity in _get_identities(directory / name)}
    if identities and any(identities & _get_identities(replace(root, path=file.path)) for file in source.listed_files):
        raise overlap_error
    if _SUCCESS_NAME in names and not overwrite:
        raise StorageError(f"{directory} already contains scores. Pass --overwrite to replace them.")
    return Destination(directory, uuid.uuid4().hex), names


def _get_identities(file: Location) -> set[Hashable]:
    """Return a file's normalized path and, if a local file has that path, its inode.

    The type of the file system is ignored, because a wrapper such as `simplecache::` reaches the same files.
    """
    identities: set[Hashable] = {posixpath.normpath(file.path)}
    if os.path.isabs(file.path) and os.path.exists(file.path):
        status = os.stat(file.path)
        identities.add((status.st_dev, status.st_ino))
    return identities
