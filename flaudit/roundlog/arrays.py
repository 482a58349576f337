"""Arrays as the log stores them: little-endian, row-major, and known by their SHA-256."""

import hashlib
import math
import mmap
import os
from functools import cache
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from flaudit.aggregation import Vector
from flaudit.errors import InvalidInputError
from flaudit.roundlog.schema import Array, DataType, FloatType

AnyArray = NDArray[Any]
DATA_TYPES: tuple[str, ...] = get_args(DataType)
FLOAT_TYPES: tuple[str, ...] = get_args(FloatType)
ROUNDING = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23, "float64": 2.0**-52}
"""The relative rounding error of each floating-point type."""
_MAPPED_BYTES = 2**18
"""Smaller arrays are read into memory, which is quicker, aligns them, and holds no file open."""


@cache
def numpy_type(dtype: str) -> np.dtype[Any]:
    """Return the NumPy type of one of the log's type names."""
    if dtype != "bfloat16":
        return np.dtype(dtype).newbyteorder("<")
    import ml_dtypes  # Deferred: it takes half as long to load as torch.

    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


def as_stored(values: AnyArray) -> AnyArray:
    """Return the values in the log's byte order and layout, copying only if they differ."""
    if (dtype := values.dtype.name) not in DATA_TYPES:
        raise InvalidInputError(f"a round log cannot hold values of type {dtype}")
    return np.asarray(values, numpy_type(dtype), order="C")


def as_float32(values: AnyArray) -> Vector:
    """Return the values as float32. A float64 beyond that range becomes infinite, and is reported as such."""
    if values.dtype == np.float32:
        return values
    with np.errstate(over="ignore"):
        return np.asarray(values, np.float32)


def bytes_of(stored: AnyArray) -> memoryview:
    """Return a view of the bytes of an array that is already in stored form."""
    return stored.ravel().view(np.uint8).data


def describe(values: AnyArray) -> Array:
    """Return the description under which a record refers to these values."""
    stored = as_stored(values)
    return Array(dtype=stored.dtype.name, shape=stored.shape, sha256=hashlib.sha256(bytes_of(stored)).hexdigest())


def byte_count(array: Array) -> int:
    """Return the size of the array's values."""
    return math.prod(array.shape) * numpy_type(array.dtype).itemsize


def mapped(descriptor: int, offset: int, array: Array) -> AnyArray:
    """Return a read-only view of an array in an open file; the mapping ends with the view."""
    dtype, size = numpy_type(array.dtype), byte_count(array)
    if size < _MAPPED_BYTES:
        return np.frombuffer(os.pread(descriptor, size, offset), dtype).reshape(array.shape)
    lead = offset % mmap.ALLOCATIONGRANULARITY
    pages = mmap.mmap(descriptor, lead + size, access=mmap.ACCESS_READ, offset=offset - lead)
    return np.frombuffer(pages, dtype, offset=lead).reshape(array.shape)
