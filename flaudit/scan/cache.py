"""The scan on disk, so that a pipe reads the log once and a stopped job can resume."""

import fcntl
import hashlib
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np

from flaudit import __version__
from flaudit.errors import UsageError
from flaudit.roundlog import RoundLog
from flaudit.scan.rows import Rows

MAX_BYTES = 2 * 2**30
"""The oldest scans are deleted to keep the folder below this size."""
_NEWEST = 2  # So many files stay in any case: a pipe's next stage needs the sizes and the question's rows.
_SUFFIX = ".flaudit-scan"
_ZEROS = 2**20


def default_folder() -> Path:
    """Return flaudit's folder in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flaudit"


def folder_for(log: RoundLog, chosen: Path | None) -> Path:
    """Return where a log's scans are kept."""
    folder = chosen or default_folder()
    if folder.resolve().is_relative_to(log.path.resolve()):
        raise UsageError(f"the cache {folder} would change the input {log.path}; choose another --cache-dir")
    return folder


class RowFile:
    """Rows at fixed places, each with a checksum, so that any of them can be written at any time.

    Attributes:
        name: Stands for the identity.

    Args:
        folder: Where scans are kept.
        identity: Everything that the rows depend on.
        row_type: Its last field is `checksum`.
        count: The number of rows. The file grows if it had fewer.
    """

    def __init__(self, folder: Path, identity: Sequence[object], row_type: np.dtype[np.void], count: int) -> None:
        self.row_type = row_type
        self._covered = int(row_type.fields["checksum"][1]) if row_type.fields else 0
        self.name = hashlib.sha256(json.dumps([__version__, str(row_type), *identity]).encode()).hexdigest()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Sketches of updates can leak training data.
        path, size = folder / f"{self.name}{_SUFFIX}", count * self.row_type.itemsize
        _make_room(path, size)
        self._file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b", buffering=0)
        self._reserve(path, size)
        os.utime(path)
        self.rows: Rows = np.asarray(np.memmap(self._file, self.row_type, "r", shape=(count,)))

    def has(self, span: slice, progress: int = 0) -> bool:
        """Return whether these rows are written and undamaged and, if they have that field, have come so far."""
        rows = self.rows[span]
        if not rows["checksum"].all() or (progress and (rows["progress"] < progress).any()):
            return False
        return bool(np.array_equal(self._checksums(rows, span.start), rows["checksum"]))

    def put(self, start: int, rows: Rows) -> None:
        """Write rows. Not through the mapping, where a full disk would kill the process."""
        rows["checksum"] = self._checksums(rows, start)
        self._write(rows.view(np.uint8).data, start * self.row_type.itemsize)

    def clear(self) -> None:
        """Make every row unwritten."""
        size, offset = self.row_type.itemsize, self._covered
        for row in np.flatnonzero(self.rows["checksum"]).tolist():
            os.pwrite(self._file.fileno(), bytes(4), row * size + offset)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Wait for any other process that has locked the file, and keep all others waiting."""
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def close(self) -> None:
        """Release the file. The rows stay readable."""
        self._file.close()

    def _reserve(self, path: Path, size: int) -> None:
        """Give the file its size without holes: on a full disk, even reading one through the mapping can kill."""
        if os.fstat(self._file.fileno()).st_size >= size:
            return
        try:
            with self.locked():  # Another process may have begun to write rows.
                for offset in range(os.fstat(self._file.fileno()).st_size, size, _ZEROS):
                    self._write(memoryview(bytes(min(_ZEROS, size - offset))), offset)
        except OSError as error:
            self.close()
            path.unlink(missing_ok=True)
            advice = f"{error.strerror} for a scan of {size:,} bytes; choose another --cache-dir"
            raise OSError(error.errno, advice, str(path.parent)) from error

    def _write(self, pending: memoryview, offset: int) -> None:
        while pending:
            written = os.pwrite(self._file.fileno(), pending, offset)
            pending, offset = pending[written:], offset + written

    def _checksums(self, rows: Rows, start: int) -> Rows:
        covered = rows.view(np.uint8).reshape(len(rows), -1)[:, : self._covered]
        sums = (zlib.crc32(row, zlib.crc32(f"{self.name} {at}".encode())) | 1 for at, row in enumerate(covered, start))
        return np.fromiter(sums, np.uint32, len(rows))


@contextmanager
def all_locked(files: Iterable[RowFile]) -> Iterator[None]:
    """Lock some files, in an order in which no two processes can wait for each other."""
    with ExitStack() as stack:
        for file in sorted(files, key=lambda file: file.name):
            stack.enter_context(file.locked())
        yield


def _make_room(kept: Path, size: int) -> None:
    others = []
    for path in kept.parent.glob(f"*{_SUFFIX}"):
        with suppress(FileNotFoundError):  # Another process may be making room too.
            status = path.stat()
            others += [] if path == kept else [(status.st_mtime, status.st_size, path)]
    for at, (_, other_size, path) in enumerate(sorted(others, reverse=True)):
        size += other_size
        if size > MAX_BYTES and at >= _NEWEST:
            path.unlink(missing_ok=True)
