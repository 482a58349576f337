"""What the two containers share. A container checks how things are stored, and not what they say."""

import os
import stat
from pathlib import Path
from typing import BinaryIO

from flaudit.errors import RuleError
from flaudit.roundlog.schema import MAX_RECORD_BYTES, Array

PIECE = 2**18
"""Bytes. In a virtual machine, one large write can take several times the CPU time of many small ones."""
SALVAGE_ADVICE = "flaudit convert --salvage saves what is intact"


def check_record_size(name: str, size: int) -> None:
    """Refuse a record that is too large, before reading it."""
    if size > MAX_RECORD_BYTES:
        raise RuleError("RL-006", f"{name} holds {size} bytes; the limit is {MAX_RECORD_BYTES}")


def unlike_its_record(name: str, found: str, expected: Array) -> RuleError:
    """Return the error for an array that is missing, or has another type or shape than declared."""
    declared = f"{expected.dtype} {list(expected.shape)}"
    return RuleError("RL-011", f"{name} is {found}, but its record declares {declared}")


def file_identity(status: os.stat_result) -> str:
    """Return a text that any write to the file changes: programs cannot set its change time."""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def open_regular(path: Path) -> BinaryIO:
    """Open a file for mapping. Opening a named pipe could wait for ever."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise RuleError("RL-004", f"{path} must be a regular file or a directory; a log cannot come through a pipe")
    return path.open("rb")
