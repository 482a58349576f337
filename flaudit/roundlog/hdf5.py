"""The sealed container: one HDF5 file."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from flaudit.errors import RuleError
from flaudit.roundlog import names
from flaudit.roundlog.arrays import AnyArray, mapped, numpy_type
from flaudit.roundlog.container import (
    PIECE,
    SALVAGE_ADVICE,
    check_record_size,
    file_identity,
    open_regular,
    unlike_its_record,
)
from flaudit.roundlog.schema import Array

_STAND_INS = {"bfloat16": "<u2", "bool": "u1"}  # HDF5 has no portable form of either.
_MIN_CACHE, _CACHED_A_ROUND, _MAX_CACHE = 2**18, 32, 2**26  # Bytes.
_REMEMBERED = 4096  # Arrays whose place is kept, so that a short log is searched only once.


@cache
def _hdf5_type(dtype: str) -> np.dtype[Any]:
    return numpy_type(_STAND_INS.get(dtype, dtype))


@contextmanager
def _parsing(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError) as error:
        # h5py reports damaged structures as any of these.
        advice = "" if "signature not found" in str(error) else f"; {SALVAGE_ADVICE}"
        raise RuleError("RL-001", f"{what} is cut short, damaged or not HDF5: {error}{advice}") from error


class _Dataset(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...] | None
    offset: int | None
    """None if its values are not all in the file."""


class Hdf5Source:
    """Uses the HDF5 library to find each array, and maps the bytes itself."""

    def __init__(self, path: Path) -> None:
        self._raw = open_regular(path)
        try:
            with _parsing(str(path)):
                # Cluster file systems may lack locks. Under the default driver, the library would share the file
                # with any other handle in this process, and refuse if that one locks.
                self._file = h5py.File(path, "r", driver="stdio", locking=False)
        except RuleError:
            self._raw.close()
            raise
        self._size = os.fstat(self._raw.fileno()).st_size
        self._rounds = self._longest_record = 0
        # A look-up costs more than hashing a small update.
        self._group, self._dataset = lru_cache(16)(self._open), lru_cache(_REMEMBERED)(self._find)

    def record(self, name: str) -> bytes | None:
        """Return a record's bytes, or None if there is no such record."""
        if (found := self._dataset(name)) is None:
            return None
        if found.dtype != np.uint8 or not found.shape or len(found.shape) != 1:
            raise RuleError("RL-004", f"{name} must be a one-dimensional dataset of uint8")
        check_record_size(name, size := found.shape[0])
        if size > self._longest_record:
            self._longest_record = size
            self._fit_cache()
        return os.pread(self._raw.fileno(), size, _written(name, found))

    def round_folders(self) -> list[str]:
        """Return the names in `rounds`, in any order."""
        with _parsing(names.ROUNDS):
            group = self._open(names.ROUNDS)
            folders = [name.decode() for name in group] if isinstance(group, h5py.h5g.GroupID) else []
        self._rounds = len(folders)
        self._fit_cache()
        return folders

    def array(self, name: str, expected: Array) -> AnyArray:
        """Map an array, if it has the expected type and shape."""
        if (found := self._dataset(name)) is None:
            raise unlike_its_record(name, "missing", expected)
        if (found.dtype, found.shape) != (_hdf5_type(expected.dtype), expected.shape):
            raise unlike_its_record(name, f"{found.dtype} {list(found.shape or ())}", expected)
        return mapped(self._raw.fileno(), _written(name, found), expected)

    def fingerprint(self, within: str = "") -> str:
        """Return a text that changes whenever the file is written to or replaced, in whichever of its folders."""
        return file_identity(os.fstat(self._raw.fileno()))

    def close(self) -> None:
        """Release the file."""
        self._group.cache_clear()
        self._file.close()
        self._raw.close()

    def _fit_cache(self) -> None:
        """The library's cache takes 14 times its nominal size. It must hold the names in any one group."""
        cache = self._file.id.get_mdc_config()
        size = min(_MAX_CACHE, _MIN_CACHE + _CACHED_A_ROUND * self._rounds + self._longest_record // 2)
        cache.set_initial_size, cache.initial_size, cache.min_size, cache.max_size = True, size, size, size
        self._file.id.set_mdc_config(cache)

    def _open(self, name: str) -> Any:
        # HDF5 follows links into other files unasked, so look at each one before opening it.
        folder, _, last = name.rpartition("/")
        group, member = self._group(folder) if folder else self._file.id, last.encode()
        if not isinstance(group, h5py.h5g.GroupID) or not group.links.exists(member):
            return None
        if group.links.get_info(member).type != h5py.h5l.TYPE_HARD:
            raise RuleError("RL-003", f"{name} is reached through a link")
        return h5py.h5o.open(group, member)

    def _find(self, name: str) -> _Dataset | None:
        with _parsing(name):
            if (node := self._open(name)) is None:
                return None
            if not isinstance(node, h5py.h5d.DatasetID):
                raise RuleError("RL-004", f"{name} must be a dataset")
            if (offset := node.get_offset()) is None:  # Only contiguous values in this file have one.
                storage = node.get_create_plist()
                if storage.get_layout() == h5py.h5d.VIRTUAL or storage.get_external_count():
                    raise RuleError("RL-003", f"{name} keeps its values in another file")
                if storage.get_layout() != h5py.h5d.CONTIGUOUS:
                    raise RuleError("RL-004", f"{name} must be stored contiguously, without chunks or compression")
            dtype, shape = node.dtype, node.shape
        size = math.prod(shape or ()) * dtype.itemsize
        is_inside = offset is not None and offset + size <= self._size
        return _Dataset(dtype, shape, offset if is_inside else None if size else 0)


def _written(name: str, dataset: _Dataset) -> int:
    if dataset.offset is None:
        raise RuleError("RL-004", f"{name} was declared, but its values were never written")
    return dataset.offset


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # h5py reports a full disk as either, in a page of text.
        code = re.search(r"errno = ([0-9]+)", str(error))
        raise OSError(f"could not write the HDF5 file: {os.strerror(int(code[1])) if code else error}") from error


class Hdf5Sink:
    """Writes a new file, which is worthless until it is closed."""

    def __init__(self, path: Path) -> None:
        access, creation = h5py.h5p.create(h5py.h5p.FILE_ACCESS), h5py.h5p.create(h5py.h5p.FILE_CREATE)
        access.set_libver_bounds(h5py.h5f.LIBVER_EARLIEST, h5py.h5f.LIBVER_LATEST)
        access.set_file_locking(False, False)
        # Aligned arrays can be multiplied where they are mapped. To align a small object, though, the
        # library searches every gap that earlier ones left, and writing a log would take quadratic time.
        access.set_alignment(4096, 64)
        # A buffered write fails only when its dataset is closed, after which the library crashes the process.
        access.set_sieve_buf_size(0)
        creation.set_obj_track_times(False)
        self._linking, self._storing = h5py.h5p.create(h5py.h5p.LINK_CREATE), h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        self._linking.set_create_intermediate_group(True)
        self._storing.set_obj_track_times(False)
        self._uncommitted: set[str] = set()
        with _writing():
            self._file = h5py.File(h5py.h5f.create(os.fsencode(path), h5py.h5f.ACC_EXCL, creation, access))

    def put_record(self, name: str, raw: bytes) -> None:
        """Store a record."""
        self.put_array(name, np.frombuffer(raw, np.uint8))
        self._uncommitted.clear()

    def put_array(self, name: str, stored: AnyArray) -> None:
        """Store an array that is already in stored form, in place of any under that name since the last record."""
        values = stored.view(_hdf5_type(stored.dtype.name))
        with _writing():  # `create_dataset` would take most of the time of a log of small updates.
            if name in self._uncommitted:
                self.discard(name)
            self._uncommitted.add(name)
            form = h5py.h5t.py_create(values.dtype), h5py.h5s.create_simple(values.shape)
            dataset = h5py.h5d.create(self._file.id, name.encode(), *form, dcpl=self._storing, lcpl=self._linking)
            if values.nbytes <= PIECE:
                dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, values)
                return
            space, rows = dataset.get_space(), max(1, len(values) * PIECE // values.nbytes)
            for at in range(0, len(values), rows):
                piece = values[at : at + rows]
                space.select_hyperslab((at,) + (0,) * (values.ndim - 1), piece.shape)
                dataset.write(h5py.h5s.create_simple(piece.shape), space, piece)

    def array(self, name: str, expected: Array) -> AnyArray:
        """Read an array back."""
        return np.asarray(self._file[name]).view(numpy_type(expected.dtype))

    def discard(self, name: str) -> None:
        """Remove an array, or a folder of arrays, that no record refers to, if it exists."""
        if name in self._file:
            del self._file[name]

    def close(self) -> None:
        """Finish the file."""
        with _writing():
            self._file.close()
