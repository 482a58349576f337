"""Output files that appear whole or not at all, and never replace an input."""

import errno
import fcntl
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import combinations
from pathlib import Path

from flaudit.errors import UsageError

_MODEL_FILES = {"adapter_config.json", "config.json", "preprocessor_config.json", "tokenizer.json"}
_OUTPUT_FOLDERS: tuple[tuple[set[str], set[str]], ...] = (
    ({"run.json", "rounds"}, {"seal.json", "run", ".DS_Store"}),
    ({"adapter_model.safetensors"}, _MODEL_FILES),
    ({"model.safetensors"}, _MODEL_FILES),
    ({"bundle.json"}, {"SHA256SUMS", "index.html", "updates", "samples"}),
    (set(), set()),
)
"""What each kind of folder that flaudit writes must hold, and what else it may."""
# On a shared disk, another machine's lock may not show here, so each machine clears only its own scratch folders.
_SCRATCH_PREFIX = f".flaudit-{hashlib.sha256(os.fsencode(os.uname().nodename)).hexdigest()[:8]}-"
_drafts: list["_Draft"] = []
_groups: list["_Group"] = []


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None], *, force: bool) -> None:
    """Refuse, before any work, outputs that would destroy something or cannot be written.

    Raises:
        UsageError: An output overlaps an input, another output or a log being recorded, or exists without `force`.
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
        for folder in target.resolve().parents:
            if os.path.lexists(folder / "run.json"):
                _check_not_recording(folder)
        _check_replaceable(target)
        _clear_abandoned(target.parent)
        if os.path.lexists(target) and not force:
            raise UsageError(f"{target} exists; pass --force to replace it")
        if not target.parent.is_dir():
            raise FileNotFoundError(errno.ENOENT, "No such folder", str(target.parent))


def check_folder(folder: Path, outputs: Iterable[Path], inputs: Iterable[Path | None], *, force: bool) -> None:
    """Do as `check_outputs` for outputs in a folder that is made if need be."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file; the output is a folder")
    check_outputs(outputs if folder.exists() else [folder], inputs, force=force)


@contextmanager
def publishing(target: Path) -> Iterator[Path]:
    """Yield a scratch path, for a file or a folder, that becomes `target` if the block succeeds."""
    with _drafting(target) as draft:
        yield draft.new
        for path in [*draft.new.rglob("*"), draft.new]:
            flush_to_disk(path)
        _check_replaceable(target)  # Again, since a recorder may have started there meanwhile.
        draft.place()


def write_whole(target: Path, content: bytes | Iterable[bytes], mode: int = 0o666) -> None:
    """Write a file, at once or piece by piece, that appears whole or not at all."""
    with publishing(target) as partial:
        partial.touch(mode)
        with partial.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)


def withdraw(target: Path) -> None:
    """Delete a file, if there is one, in a way that `together` can undo."""
    with _drafting(target) as draft, suppress(FileNotFoundError):
        target.rename(draft.withdrawn)


@contextmanager
def together(*targets: Path | None, folder: Path | None = None) -> Iterator[None]:
    """Keep what the block does to these outputs only if all of it succeeds. Otherwise the earlier ones come back.

    Args:
        targets: The outputs. Each can be read at its place as soon as it is published.
        folder: A folder for them, which is made if need be and is then part of what is undone.
    """
    group = _Group({path.absolute() for path in targets if path}, None if not folder or folder.exists() else folder)
    _groups.append(group)
    try:
        if group.new_folder:
            group.new_folder.mkdir()
        yield
        group.is_complete = True
    finally:
        group.close()
        _groups.remove(group)


def stop_at_signal(number: int, _frame: object) -> None:
    """Handle a signal: remove every output that is unfinished or lacks its companions, and end the process."""
    # Raising would not do: Python drops an exception that lands in a finaliser, and the job would run on.
    try:
        for draft in reversed(_drafts):
            draft.close()
        for group in _groups:
            group.close()
    finally:
        os._exit(128 + number)


def flush_to_disk(path: Path) -> None:
    """Make a file's bytes, or a folder's names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locking(folder: Path, mode: int) -> Iterator[bool]:
    """Hold a folder's lock, and yield whether its file system has locks, which those of clusters may not.

    Raises:
        BlockingIOError: Someone else holds it, and the mode says not to wait.
    """
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        has_locks = True
        try:
            fcntl.flock(descriptor, mode)
        except BlockingIOError:
            raise
        except OSError:
            has_locks = False
        yield has_locks
    finally:
        os.close(descriptor)


class _Group:
    """Outputs that stand or fall together."""

    def __init__(self, targets: set[Path], new_folder: Path | None) -> None:
        self.targets, self.new_folder, self.is_complete = targets, new_folder, False

    def close(self) -> None:
        for draft in [draft for draft in reversed(_drafts) if draft.group is self]:
            draft.close()
        if self.new_folder and not self.is_complete:
            with suppress(OSError):  # It was never made, or someone else has put a file in it.
                self.new_folder.rmdir()


class _Draft:
    """One output's scratch folder, locked while its owner lives. A signal may close it between any two statements."""

    def __init__(self, target: Path) -> None:
        self.target, self._is_placed, self._held = target.absolute(), False, ExitStack()
        self.group = next((group for group in _groups if self.target in group.targets), None)
        # A sibling of the target, because a rename cannot cross file systems.
        self.scratch = self.target.with_name(f"{_SCRATCH_PREFIX}{uuid.uuid4().hex}.partial")
        self.new, self.withdrawn = self.scratch / f"new{target.suffix}", self.scratch / "withdrawn"
        self._old = self.scratch / "old" / self.target.name

    def open(self) -> None:
        _clear_abandoned(self.target.parent)
        while not self._old.parent.exists():  # Until it is locked, another run may take it for abandoned.
            self.scratch.mkdir()
            with suppress(FileNotFoundError):
                self._held.enter_context(locking(self.scratch, fcntl.LOCK_EX))
                self._old.parent.mkdir()

    def place(self) -> None:
        # Only a file can replace a file in one step, and that cannot be undone.
        if os.path.lexists(self.target) and (self.group or self.target.is_dir() or self.new.is_dir()):
            self.target.rename(self._old)
        self._is_placed = True
        self.new.replace(self.target)

    def close(self) -> None:
        if self.group and not self.group.is_complete:
            if self._is_placed and not os.path.lexists(self.new) and os.path.lexists(self.target):
                self.target.rename(self.new)
            self._is_placed = False
            if os.path.lexists(self.withdrawn):
                self.withdrawn.replace(self.target)
        _discard(self.scratch)
        self._held.close()
        with suppress(ValueError):
            _drafts.remove(self)


@contextmanager
def _drafting(target: Path) -> Iterator[_Draft]:
    draft = _Draft(target)
    _drafts.append(draft)
    try:
        draft.open()
        yield draft
    finally:
        if draft.group is None:
            draft.close()


def _clear_abandoned(folder: Path) -> None:
    """Remove the scratch folders of runs that were killed. Only a dead owner leaves one unlocked."""
    for scratch in folder.glob(f"{_SCRATCH_PREFIX}*.partial"):
        with suppress(OSError), locking(scratch, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_ours:
            if is_ours and not (scratch / "old").is_symlink():
                _discard(scratch)


def _discard(scratch: Path) -> None:
    for old in scratch.glob("old/*"):
        if not os.path.lexists(scratch.parent / old.name):
            old.rename(scratch.parent / old.name)
    shutil.rmtree(scratch, ignore_errors=True)


def _check_not_recording(folder: Path) -> None:
    try:
        with locking(folder.resolve(), fcntl.LOCK_SH | fcntl.LOCK_NB):  # A recorder locks it before writing there.
            pass
    except BlockingIOError:
        raise UsageError(f"{folder} is a log that is being recorded; choose another place") from None


def _check_replaceable(target: Path) -> None:
    if target.is_dir():
        _check_not_recording(target)
        # Replacing a folder deletes all of it, and other programs write a run.json too.
        members = {path.name for path in target.iterdir()}
        if not any(needed <= members <= needed | optional for needed, optional in _OUTPUT_FOLDERS):
            raise UsageError(f"{target} is a folder that holds other files; choose another place")
    elif target.exists() and not target.is_file():
        raise UsageError(f"{target} is not a regular file; choose another place")


def _overlap(first: Path, second: Path) -> bool:
    if first.exists() and second.exists() and first.samefile(second):
        return True
    first, second = first.resolve(), second.resolve()
    return first.is_relative_to(second) or second.is_relative_to(first)
