"""The published runs of an output: listing them, choosing the latest, and deleting old ones."""

import datetime
import os
import re
from collections import defaultdict
from contextlib import suppress

from dask_distinf.errors import ParameterError, StorageError, suggest_name
from dask_distinf.jobs.publish import (
    CLAIM_NAME,
    LATEST_NAME,
    MANIFEST_NAME,
    Manifest,
    encode_json,
    get_marked_path,
    get_marker_name,
    list_markers,
    read_latest,
    read_manifest,
    reset_latest,
)
from dask_distinf.storage.files import Location, StorageOptions, Url

# A run claims its directory only after it has fitted everything, and then needs seconds to complete it.
_ABANDONED_AFTER = datetime.timedelta(days=1)
_DIRECTORY_NAME = re.compile(r"\w[\w.:+-]*")


def require_latest(output: Location) -> Manifest:
    """Return the content of `latest.json`, which must be valid."""
    if (latest := read_latest(output)) is None:
        raise StorageError(f"{output / LATEST_NAME} is missing or damaged. Pass the output of a job that has run.")
    return latest


def _list_run_files(output: Location) -> dict[str, list[str]]:
    """Return the files of each directory in `runs`, by its path relative to the output."""
    files = defaultdict(list)
    for name in (output / "runs").list_names():
        directory, _, file_name = name.partition("/")
        if file_name:
            files[f"runs/{directory}"].append(file_name)
    return files


def list_runs(output: Location) -> list[Manifest]:
    """Return the manifests of the complete runs, the oldest first. A copy of a run's directory is no run."""
    manifests = {path: read_manifest(output, path) for path in _list_run_files(output)}
    return sorted((each for path, each in manifests.items() if each and each["path"] == path), key=get_marker_name)


def find_run(output: Location, run: str) -> Manifest:
    """Return the manifest of the complete run in the directory `runs/<run>`."""
    name = run.removeprefix("runs/").rstrip("/")
    manifest = read_manifest(output, f"runs/{name}") if _DIRECTORY_NAME.fullmatch(name) else None
    if manifest is None or manifest["path"] != f"runs/{name}":
        names = [each["path"].removeprefix("runs/") for each in reversed(list_runs(output))]
        raise StorageError(
            f"{output} has no complete run {name!r}. {suggest_name(name, names) if names else ''}".strip()
        )
    return manifest


def promote_run(output: Url, run: str, storage_options: StorageOptions = None) -> None:
    """Point `latest.json` at a chosen run, for example to roll back. The next newer run advances it again.

    Parameters
    ----------
    output : str or path
        A job's output.
    run : str
        The name of a directory in `runs`: the run's id, with the suffix of its attempt if it has one.
    storage_options : dict, optional
        Passed to the file system.

    Raises
    ------
    StorageError
        If there is no such complete run, or if a newer run was published at the same time.
    """
    location = Location.from_url(output, storage_options)
    if not reset_latest(location, find_run(location, run)):
        raise StorageError(f"{LATEST_NAME} does not name {run!r}: another process changed {location}. Try again.")


def prune_runs(output: Url, keep: int, *, dry_run: bool = False, storage_options: StorageOptions = None) -> list[str]:
    """Delete old runs. The latest run, any newer one and any in progress are never deleted.

    Parameters
    ----------
    output : str or path
        A job's output.
    keep : int
        The number of complete runs to keep, counting back from the latest by logical date. An incomplete run is
        deleted once its last write is a day old.
    dry_run : bool
        Whether only to list the runs.
    storage_options : dict, optional
        Passed to the file system.

    Returns
    -------
    list of str
        The paths of the deleted runs, relative to `output`.
    """
    if keep < 1:
        raise ParameterError(f"keep={keep} must be at least 1, since the latest run is always kept.")
    location = Location.from_url(output, storage_options)
    latest_marker = get_marker_name(require_latest(location))
    run_files = _list_run_files(location)
    older_runs = [manifest for manifest in list_runs(location) if get_marker_name(manifest) < latest_marker]
    expired: dict[str, Manifest | None] = {each["path"]: each for each in older_runs[::-1][keep - 1 :]}
    expired |= {path: None for path, names in run_files.items() if _is_abandoned(location / path, names)}
    protected_paths = _get_protected_paths(location)
    paths = sorted(expired.keys() - protected_paths)
    return paths if dry_run else [path for path in paths if _delete_run(location, path, expired[path])]


def _get_protected_paths(output: Location) -> set[str]:
    """Return the paths of the latest run and of the runs that a concurrent process may make the latest."""
    return {*map(get_marked_path, list_markers(output)), require_latest(output)["path"]}


def _is_abandoned(directory: Location, names: list[str]) -> bool:
    if MANIFEST_NAME in names or CLAIM_NAME not in names:
        return False
    with directory.translate_errors("list"):
        try:
            last_write = max(directory.fs.modified((directory / name).path) for name in names)
        except FileNotFoundError:  # A temporary file was renamed, so the run is in progress.
            return False
    return datetime.datetime.now(datetime.UTC) - last_write.astimezone(datetime.UTC) > _ABANDONED_AFTER


def _delete_run(output: Location, path: str, manifest: Manifest | None) -> bool:
    """Delete a run, unless it is promoted concurrently, and return whether it was deleted.

    A promotion writes its marker and then reads the manifest, and this does the reverse. So either the promotion finds
    no complete run, or this finds the marker.
    """
    directory = output / path
    directory.remove([MANIFEST_NAME])
    if path in _get_protected_paths(output):
        if manifest:
            (directory / MANIFEST_NAME).write(encode_json(manifest))
        return False
    # The claim goes last, so that no retry writes to a directory that is being deleted.
    directory.remove(sorted(directory.list_names(), key=lambda name: name == CLAIM_NAME))
    if directory.is_local:
        with suppress(OSError):  # A retry has claimed it again.
            os.rmdir(directory.path)
    return True
