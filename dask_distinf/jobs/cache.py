"""Encrypted summaries of each input file, stored under the output so that a rerun reads only new and changed files.

A summary can determine a row, so each is encrypted under a key that only a reader of its source file can derive.
docs/jobs.md states the guarantee and its limit.
"""

import hashlib
import hmac
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

import dask_distinf
from dask_distinf.errors import StorageError
from dask_distinf.readers.listing import DataFile
from dask_distinf.storage.files import Location
from dask_distinf.storage.saved import Saveable, from_json

_MAX_UNSAMPLED_BYTES = 2**18  # The key of a file up to this size depends on all of its bytes.
_SAMPLE_COUNT = 5
_SAMPLE_BYTES = 2**14
_NONCE_BYTES = 12
_MIN_ENTRY_BYTES = 2**12
_SMALL_ENTRY_BYTES = 2**20  # A larger summary is stored only if it is smaller than its source file.
_MAX_ENTRY_BYTES = 2**30

_ENTRY_NAME = re.compile(r"[0-9a-f]{24}-[0-9a-f]{24}\.bin")
_PLAINTEXT_ENTRY_NAME = re.compile(r"[0-9a-f]{24}-[0-9a-f]{24}\.json")  # Written by release 0.1.0.


def compute_digest(*parts: object) -> str:
    """Return 24 hexadecimal digits that identify the repr of `parts`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _compute_hmac(key: bytes, *parts: object) -> bytes:
    return hmac.digest(key, repr(parts).encode(), "sha256")


def mask_version(file: DataFile, secret: str) -> str:
    """Return a token that changes with the version of `file`. The version is key material, and is never published."""
    return _compute_hmac(secret.encode(), "version", file.path, file.version).hex()[:24]


@dataclass(frozen=True)
class CacheEntry:
    """The stored summary of one fragment for one request."""

    location: Location
    name: str
    max_bytes: int
    key: bytes = field(repr=False)

    def read[T: Saveable](self, message_type: type[T]) -> T | None:
        """Return the summary, or None if the entry is absent or damaged."""
        data = self.location.read_if_present()
        if data is None or len(data) < _MIN_ENTRY_BYTES:
            return None
        try:
            plaintext = AESGCM(self.key).decrypt(data[:_NONCE_BYTES], memoryview(data)[_NONCE_BYTES:], None)
            return from_json(plaintext.rstrip(), self.name, lambda _kind: message_type)
        except InvalidTag, StorageError:
            return None

    def write(self, summary: Saveable) -> bool:
        """Store `summary` unless it is larger than `max_bytes`, and return whether it was stored."""
        plaintext = summary.to_json()
        if len(plaintext) > self.max_bytes:
            return False
        # The exact length would depend on the summary's values. It is rounded up by at most an eighth.
        step = max(_MIN_ENTRY_BYTES, 2 ** (len(plaintext).bit_length() - 4))
        padded = plaintext + b" " * (-len(plaintext) % step)
        nonce = os.urandom(_NONCE_BYTES)
        self.location.write(nonce + AESGCM(self.key).encrypt(nonce, padded, None))
        return True


@dataclass(frozen=True)
class Cache:
    """The entries in `directory`. `secret` is the job's `cache_secret`, which may be empty."""

    directory: Location
    secret: str = field(repr=False)

    def derive_file_key(self, root: Location, file: DataFile) -> bytes:
        """Return the key of `file` on the file system of `root`, from the secret, its version and its bytes.

        The footer alone would not do: it may lack statistics, and catalogs copy it. Evenly spaced blocks fall in
        the columns in proportion to their compressed sizes, so mostly in those that are hardest to guess.
        """
        location = replace(root, path=file.path)
        if file.size <= _MAX_UNSAMPLED_BYTES:
            blocks = location.read_ranges([0], file.size)
        else:
            starts = [(file.size - _SAMPLE_BYTES) * index // (_SAMPLE_COUNT - 1) for index in range(_SAMPLE_COUNT)]
            blocks = location.read_ranges(starts, _SAMPLE_BYTES)
        salt = _compute_hmac(self.secret.encode(), "salt", file.path, file.version)
        return hmac.digest(salt, b"".join(blocks), "sha256")

    def get_entry(self, file: DataFile, file_key: bytes, parameters: object) -> CacheEntry:
        """Return the entry of `file` for the summary that the repr of `parameters` determines."""
        request_key = _compute_hmac(file_key, dask_distinf.__version__, parameters)
        name = f"{mask_version(file, self.secret)}-{_compute_hmac(request_key, 'name').hex()[:24]}.bin"
        return CacheEntry(
            location=self.directory / name,
            name=name,
            max_bytes=min(max(file.size, _SMALL_ENTRY_BYTES), _MAX_ENTRY_BYTES),
            key=_compute_hmac(request_key, "encryption"),
        )

    def remove_stale_entries(self, used_names: Collection[str], listed_files: Iterable[DataFile]) -> None:
        """Delete all entries except those in `used_names` and those of listed files that the run did not use."""
        used_tokens = {name.partition("-")[0] for name in used_names}
        retained_tokens = {mask_version(file, self.secret) for file in listed_files} - used_tokens
        self.directory.remove(
            name
            for name in self.directory.list_names()
            if _PLAINTEXT_ENTRY_NAME.fullmatch(name)
            or (
                _ENTRY_NAME.fullmatch(name) and name not in used_names and name.partition("-")[0] not in retained_tokens
            )
        )
