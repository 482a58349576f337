"""A stage's input, and the log behind it."""

import errno
from pathlib import Path

from flaudit.errors import InvalidInputError, UsageError
from flaudit.findings import Findings, read_findings
from flaudit.roundlog import RoundLog
from flaudit.roundlog.writer import HDF5_SUFFIXES

Source = Path | str | Findings
"""A log, a saved stream, or an earlier stage's result."""
_HDF5_SIGNATURE = b"\x89HDF"


def path_of(source: Source) -> Path | None:
    """Return the file or folder that a source is, if it is one."""
    return None if isinstance(source, Findings) else Path(source)


def is_log(path: Path) -> bool:
    """Return whether a path names a log rather than a stream."""
    if path.is_dir() or path.suffix.lower() in HDF5_SUFFIXES:
        return True
    if not path.is_file():  # A pipe can be read only once, and only a stream comes through one.
        return False
    with path.open("rb") as file:
        return file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE


def open_source(source: Source, moved_log: Path | None, *, accept_edited: bool) -> tuple[Findings, RoundLog]:
    """Return the findings so far, and their log, which the caller must close."""
    if not isinstance(source, Findings) and is_log(Path(source)):
        if moved_log is not None:
            raise UsageError(f"--log is for a stream whose log has moved, but {source} is itself a log")
        if accept_edited:
            raise UsageError(f"--accept-edited is for a stream, but {source} is a log")
        log = RoundLog(source)
        return Findings.about(Path(source), log.digest), log
    findings = source if isinstance(source, Findings) else read_findings(source, accept_edited=accept_edited)
    return findings, open_log_of(findings, moved_log)


def open_log_of(findings: Findings, moved_log: Path | None) -> RoundLog:
    """Open the log that a stream names, if it is still the same log."""
    named = findings.header.log
    path = moved_log or Path(named.path)
    if not (path.is_file() or path.is_dir()):
        raise FileNotFoundError(errno.ENOENT, "The stream's log is not here; --log says where it is", str(path))
    log = RoundLog(path)
    if log.digest != named.digest:
        log.close()
        raise InvalidInputError(f"{path} is not the log that the findings are about: it was altered or replaced")
    return log
