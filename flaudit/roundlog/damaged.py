"""Reading whatever is intact in a damaged log, in either container."""

import hashlib
import mmap
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flaudit.errors import RuleError
from flaudit.roundlog import names
from flaudit.roundlog.arrays import AnyArray, byte_count, numpy_type
from flaudit.roundlog.container import open_regular
from flaudit.roundlog.directory import DirectorySource
from flaudit.roundlog.schema import MAX_RECORD_BYTES
from flaudit.roundlog.stored import Stored

# The data layout message of a contiguous dataset, after its header in an object header of version 1 or 2:
# the message's version, the class, then the address and the size of the values.
_LAYOUT = re.compile(rb"\x08(?:\x00\x18\x00.\x00\x00\x00|\x12\x00.(?:..)?)[\x03\x04]\x01(.{8})(.{8})", re.DOTALL)


class Candidate(NamedTuple):
    """Bytes that may be a record, and the name that they had, if that is known."""

    name: str | None
    raw: bytes


class _DamagedDirectory:
    def __init__(self, path: Path) -> None:
        self._source = DirectorySource(path)

    def records(self) -> Iterator[Candidate]:
        rounds = (f"{names.ROUNDS}/{folder}/{names.ROUND_RECORD}" for folder in sorted(self._source.round_folders()))
        for name in (names.RUN, *rounds, names.SEAL):
            with suppress(RuleError):
                yield Candidate(name, self._source.record(name) or b"")

    def array(self, stored: Stored) -> AnyArray | None:
        with suppress(RuleError):
            return stored.checked(self._source.array(stored.name, stored.array))
        return None


class _DamagedHdf5:
    """Finds datasets by their digests, without the HDF5 library.

    The library refuses a cut file, and the table of the rounds' names moves toward the end as it grows. But each
    dataset's own header lies near its values.
    """

    def __init__(self, path: Path) -> None:
        with open_regular(path) as file:
            is_empty = not path.stat().st_size
            self._bytes = memoryview(b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        self._datasets: dict[str, memoryview] = {}
        allowance = 2 * len(self._bytes)  # Real datasets do not overlap, and forged ones must not hold this up.
        for match in _LAYOUT.finditer(self._bytes):
            offset, size = (int.from_bytes(field, "little") for field in match.groups())
            if offset + size <= len(self._bytes) and size <= allowance:
                allowance -= size
                dataset = self._bytes[offset : offset + size]
                self._datasets[hashlib.sha256(dataset).hexdigest()] = dataset

    def records(self) -> Iterator[Candidate]:
        for dataset in self._datasets.values():
            if len(dataset) <= MAX_RECORD_BYTES and bytes(dataset[:64]).lstrip().startswith(b"{"):
                yield Candidate(None, bytes(dataset))

    def array(self, stored: Stored) -> AnyArray | None:
        expected, size = stored.array, byte_count(stored.array)
        dataset = self._datasets.get(expected.sha256) if size else b""
        if dataset is None or len(dataset) != size:
            return None
        return np.frombuffer(dataset, numpy_type(expected.dtype)).reshape(expected.shape)


DamagedLog = _DamagedDirectory | _DamagedHdf5
"""Its `records` yields whatever may be a record, and `array` returns an array that still matches its digest."""


def open_damaged(path: Path) -> DamagedLog:
    """Open a damaged log."""
    return _DamagedDirectory(path) if path.is_dir() else _DamagedHdf5(path)
