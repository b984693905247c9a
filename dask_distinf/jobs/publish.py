"""The publishing protocol: `latest.json` always names a complete run, despite killed and concurrent processes."""

import datetime
import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

from dask_distinf.storage.files import Location

type Manifest = dict[str, Any]

CLAIM_NAME = ".claimed"
MANIFEST_NAME = "manifest.json"
LATEST_NAME = "latest.json"

_MARKER_DIRECTORY = ".published"
_MARKER_NAME = re.compile(r"([\d.T-]+_){2}[^/]+")
_LATEST_KEYS = ("format_version", "run_id", "path", "as_of", "finished", "files_read", "drifted")


def encode_json(value: Mapping[str, Any]) -> bytes:
    """Return the content of a manifest or of `latest.json`."""
    return json.dumps(value, indent=1, allow_nan=False).encode()


def _read_record(location: Location, required_keys: tuple[str, ...]) -> Manifest | None:
    data = location.read_if_present()
    try:
        record = json.loads(data or b"")
    except ValueError:
        return None
    return record if isinstance(record, dict) and record.keys() >= set(required_keys) else None


def read_manifest(output: Location, path: str) -> Manifest | None:
    """Return the manifest of the run at `path`, or None if it is absent or damaged. It is the last file written."""
    return _read_record(output / path / MANIFEST_NAME, (*_LATEST_KEYS, "fingerprint"))


def read_latest(output: Location) -> Manifest | None:
    """Return the content of `latest.json`, or None if it is absent or damaged."""
    return _read_record(output / LATEST_NAME, _LATEST_KEYS)


def write_run(output: Location, files: Mapping[str, bytes], manifest: Manifest) -> Manifest:
    """Write `files` and `manifest` to a new directory, and return the manifest with that `path`.

    A directory is never written twice: a retry either finds the same run there, or claims `<run id>.2`.
    """
    for attempt in itertools.count(1):
        path = f"runs/{manifest['run_id']}" + (f".{attempt}" if attempt > 1 else "")
        if (output / path / CLAIM_NAME).create_exclusively():
            break
        if (existing := read_manifest(output, path)) and existing["fingerprint"] == manifest["fingerprint"]:
            return existing
    manifest = {**manifest, "path": path}
    for name, data in {**files, MANIFEST_NAME: encode_json(manifest)}.items():
        (output / path / name).write(data)
    return manifest


def get_marker_name(manifest: Manifest) -> str:
    """Return the name of a run's marker. Names sort by logical date, and then by the time at which the run finished.

    A logical date after that time counts as that time, so that it never outranks a run that starts later.
    """
    finished = datetime.datetime.fromisoformat(manifest["finished"])
    as_of = min(datetime.datetime.fromisoformat(manifest["as_of"]), finished)
    return f"{_format_timestamp(as_of)}_{_format_timestamp(finished)}_{manifest['path'].removeprefix('runs/')}"


def _format_timestamp(timestamp: datetime.datetime) -> str:
    return timestamp.astimezone(datetime.UTC).replace(tzinfo=None).isoformat(timespec="microseconds").replace(":", "")


def get_marked_path(marker_name: str) -> str:
    """Return the path of the run that a marker names, relative to the output."""
    return f"runs/{marker_name.split('_', 2)[2]}"


def list_markers(output: Location) -> list[str]:
    """Return the names of the markers, the newest first."""
    return sorted(filter(_MARKER_NAME.fullmatch, (output / _MARKER_DIRECTORY).list_names()), reverse=True)


def advance_latest(output: Location, manifest: Manifest) -> bool:
    """Point `latest.json` at the newest complete run, and return whether that is the run of `manifest`.

    Each run writes its marker, and then writes the run of the newest marker to `latest.json`, unless another process
    has written that meanwhile. It lists the markers again afterward, so that even on a store without this guard the
    last writer has seen the newest marker.
    """
    marker_directory = output / _MARKER_DIRECTORY
    (marker_directory / get_marker_name(manifest)).write(b"")
    written_marker = None
    while True:
        with (output / LATEST_NAME).guard_replacement() as write_latest:
            markers = list_markers(output)
            if not markers or markers[0] == written_marker:
                break
            if (newest := read_manifest(output, get_marked_path(markers[0]))) is None:
                marker_directory.remove(markers[:1])  # Its run has been deleted.
            elif write_latest(encode_json({key: newest[key] for key in _LATEST_KEYS})):
                written_marker = markers[0]
    marker_directory.remove(markers[1:])
    return written_marker is not None and get_marked_path(written_marker) == manifest["path"]


def reset_latest(output: Location, manifest: Manifest) -> bool:
    """Point `latest.json` at the run of `manifest`, by removing newer markers. Return False if another run won."""
    marker_directory = output / _MARKER_DIRECTORY
    marker_name = get_marker_name(manifest)
    (marker_directory / marker_name).write(b"")  # First, so that a kill never leaves the output without a marker.
    marker_directory.remove(name for name in list_markers(output) if name > marker_name)
    return advance_latest(output, manifest)
