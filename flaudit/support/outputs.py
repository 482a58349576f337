"""Output files that appear whole or not at all, and never replace an input."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path

from flaudit.errors import UsageError

_LOG_MEMBERS = {"run.json", "seal.json", "run", "rounds", ".DS_Store"}
_unfinished: dict[Path, Path] = {}  # The scratch folder of each output being written, and its target.


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None], *, force: bool) -> None:
    """Refuse, before any work, outputs that would destroy something or cannot be written.

    Raises:
        UsageError: An output overlaps an input or another output, or exists without `force`.
        FileNotFoundError: An output's folder is missing.
    """
    targets = [path for path in outputs if path is not None]
    sources = [path for path in inputs if path is not None]
    for first, second in combinations(targets, 2):
        if _overlap(first, second):
            raise UsageError(f"two outputs would both be written to {first}")
    for target in targets:
        for source in sources:
            if _overlap(target, source):
                raise UsageError(f"{target} would change the input {source}; choose another place")
        if target.is_dir() and not _is_empty_or_log(target):
            raise UsageError(f"{target} is a folder that holds other files; choose another place")
        if target.exists() and not (target.is_file() or target.is_dir()):
            raise UsageError(f"{target} is not a regular file; choose another place")
        if os.path.lexists(target) and not force:
            raise UsageError(f"{target} exists; pass --force to replace it")
        if not target.parent.is_dir():
            raise FileNotFoundError(errno.ENOENT, "No such folder", str(target.parent))


@contextmanager
def publishing(target: Path) -> Iterator[Path]:
    """Yield a scratch path, for a file or a folder, that becomes `target` if the block succeeds."""
    scratch = target.absolute().with_name(f".flaudit-{uuid.uuid4().hex}.partial")
    _unfinished[scratch] = target
    try:
        scratch.mkdir()  # A sibling of the target, because a rename cannot cross file systems.
        partial = scratch / f"new{target.suffix}"
        yield partial
        for path in [*partial.rglob("*"), partial]:
            flush_to_disk(path)
        if target.is_dir() or (partial.is_dir() and os.path.lexists(target)):
            target.rename(scratch / "old")  # Only a file can replace a file in one step.
        partial.replace(target)
    finally:
        _discard(scratch, target)
        del _unfinished[scratch]


def write_whole(target: Path, raw: bytes, mode: int = 0o666) -> None:
    """Write a file that appears whole or not at all."""
    with publishing(target) as partial:
        partial.touch(mode)
        partial.write_bytes(raw)


def stop_at_signal(number: int, _frame: object) -> None:
    """Handle a signal: remove every output that is still being written, and end the process."""
    # Raising would not do: Python drops an exception that lands in a finaliser, and the job would run on.
    try:
        for scratch, target in list(_unfinished.items()):
            _discard(scratch, target)
    finally:
        os._exit(128 + number)


def flush_to_disk(path: Path) -> None:
    """Make a file's bytes, or a folder's names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _discard(scratch: Path, target: Path) -> None:
    if os.path.lexists(scratch / "old") and not os.path.lexists(target):
        (scratch / "old").rename(target)
    shutil.rmtree(scratch, ignore_errors=True)


def _is_empty_or_log(folder: Path) -> bool:
    # Replacing a folder deletes all of it, and other programs write a run.json too.
    members = {path.name for path in folder.iterdir()}
    return not members or {"run.json", "rounds"} <= members <= _LOG_MEMBERS


def _overlap(first: Path, second: Path) -> bool:
    if first.exists() and second.exists() and first.samefile(second):
        return True
    first, second = first.resolve(), second.resolve()
    return first.is_relative_to(second) or second.is_relative_to(first)
