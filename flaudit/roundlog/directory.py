"""The live container: a directory of immutable safetensors files."""

import hashlib
import json
import os
import shutil
import stat
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path, PurePosixPath

import safetensors

from flaudit.errors import RuleError
from flaudit.roundlog import names
from flaudit.roundlog.arrays import AnyArray, byte_count, bytes_of, mapped
from flaudit.roundlog.container import PIECE, check_record_size, file_identity, unlike_its_record
from flaudit.roundlog.schema import Array
from flaudit.support.outputs import flush_to_disk

_SUFFIX = ".safetensors"
_KEY = "values"
_FLUSHERS = 4
_TYPE_CODES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64", "bool": "BOOL", "uint8": "U8"}
_TYPE_CODES |= {f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)}


class DirectorySource:
    """Reads regular files below one directory, and nothing else."""

    def __init__(self, path: Path) -> None:
        self._root = path

    def record(self, name: str) -> bytes | None:
        """Return a record's bytes, or None if there is no such record."""
        path = self._file(name)
        if path is None:
            return None
        check_record_size(name, path.stat().st_size)
        return path.read_bytes()

    def round_folders(self) -> list[str]:
        """Return the names in `rounds`, in any order."""
        path = self._member(names.ROUNDS)
        return [folder.name for folder in path.iterdir()] if path and path.is_dir() else []

    def array(self, name: str, expected: Array) -> AnyArray:
        """Map an array, if it has the expected type and shape."""
        path = self._file(name + _SUFFIX)
        if path is None:
            raise unlike_its_record(name, "missing", expected)
        with path.open("rb") as file:
            try:
                with safetensors.safe_open(path, "numpy") as tensors:
                    if list(tensors.keys()) != [_KEY]:
                        raise RuleError("RL-004", f"{name}{_SUFFIX} must hold one tensor, named {_KEY!r}")
                    found = tensors.get_slice(_KEY)
                    code, shape = found.get_dtype(), found.get_shape()
            except safetensors.SafetensorError as error:
                raise RuleError("RL-001", f"{name}{_SUFFIX} is cut short or damaged: {error}") from error
            if (code, tuple(shape)) != (_TYPE_CODES[expected.dtype], expected.shape):
                raise unlike_its_record(name, f"{code} {shape}", expected)
            # The library has checked that the one tensor ends the file.
            return mapped(file.fileno(), path.stat().st_size - byte_count(expected), expected)

    def fingerprint(self, within: str = "") -> str:
        """Return a text that changes whenever a file, in the log or in one folder of it, is written to or replaced."""
        digest = hashlib.sha256()
        for folder, folders, files in os.walk(self._root / within):
            folders.sort()
            for name in [*folders, *sorted(files)]:
                digest.update(f"{file_identity(Path(folder, name).lstat())}\n".encode())
        return digest.hexdigest()

    def close(self) -> None:
        """Do nothing: no file stays open."""

    def _member(self, name: str) -> Path | None:
        path = self._root
        for part in PurePosixPath(name).parts:
            path /= part
            if path.is_symlink():
                raise RuleError("RL-003", f"{name} is reached through a link")
        return path if path.exists() else None

    def _file(self, name: str) -> Path | None:
        path = self._member(name)
        if path is not None and not stat.S_ISREG(path.stat().st_mode):
            raise RuleError("RL-004", f"{name} must be a regular file")
        return path


class DirectorySink(DirectorySource):
    """Writes so that a crash at any moment leaves every committed round intact.

    Files are flushed to the disk while the caller works on, and the next record waits for that.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._disk = ThreadPoolExecutor(_FLUSHERS)
        self._flushes: list[Future[None]] = []
        self._unflushed: set[Path] = set()  # Folders with new names.

    def put_record(self, name: str, raw: bytes) -> None:
        """Store a record in one step, after everything stored before it has reached the disk."""
        partial = self._write(f"{name}.partial", raw)
        self._flushes += [self._disk.submit(flush_to_disk, folder) for folder in self._unflushed]
        self._unflushed.clear()
        for flush in self._finished_flushes():
            flush.result()
        partial.replace(self._root / name)
        flush_to_disk(partial.parent)

    def put_array(self, name: str, stored: AnyArray) -> None:
        """Write what `safetensors.numpy.save` would. That copies the values twice, and holds up every other thread."""
        entry = {"dtype": _TYPE_CODES[stored.dtype.name], "shape": stored.shape, "data_offsets": [0, stored.nbytes]}
        header = json.dumps({_KEY: entry}, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        self._write(name + _SUFFIX, len(header).to_bytes(8, "little") + header, bytes_of(stored))

    def discard(self, folder: str) -> None:
        """Remove a folder of arrays that no record refers to, if it exists."""
        self._finished_flushes()
        shutil.rmtree(self._root / folder, ignore_errors=True)
        self._unflushed.discard(self._root / folder)

    def close(self) -> None:
        """Wait for the disk."""
        self._disk.shutdown()

    def _finished_flushes(self) -> set[Future[None]]:
        flushes, self._flushes = self._flushes, []
        return wait(flushes).done

    def _write(self, name: str, *parts: bytes | memoryview) -> Path:
        path = self._root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("wb") as file:
                file.writelines(part[at : at + PIECE] for part in parts for at in range(0, len(part), PIECE))
        except OSError:
            path.unlink(missing_ok=True)  # On a full disk, a part of a file takes the last of the space.
            raise
        self._flushes.append(self._disk.submit(flush_to_disk, path))
        self._unflushed.update(self._root / folder for folder in PurePosixPath(name).parents)
        return path
