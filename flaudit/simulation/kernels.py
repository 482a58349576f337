"""Compiled loops for a padded 5x5 convolution that is followed by 2x2 pooling and ReLU.

They work on one image at a time, which stays in the fastest cache. Only a window's winner has a gradient,
and only if it is positive: about one value in nine. Dense products cannot skip the others.

Images and filters are (channels, height, width). No index is checked.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Winners = NDArray[np.uint8]
"""For each window: 0 or 1 for its upper pixels, 2 or 3 for its lower ones, plus `_NOBODY` if none is positive."""
Loop = TypeVar("Loop", bound=Callable[..., Any])

SIDE = 5
GROUP = 4
"""So many filters, or patches, share one pass over memory. The number of filters must be a multiple of it."""
_MARGIN, _NOBODY = SIDE // 2, 4
_LANES = 16  # Values in a vector register. Loops run on to a multiple, so that none ends in single steps.
_index = np.uint64  # A signed index may count from the end, and the test for that keeps a loop from being vectorised.
_jit = partial(numba.njit, nogil=True, fastmath={"contract"}, error_model="numpy", forceinline=True)
_IMAGES, _WINNERS, _BIAS = numba.float32[:, :, :, ::1], numba.uint8[:, :, :, ::1], numba.float32[::1]


def _inlined(loop: Loop) -> Loop:
    return cast(Loop, _jit(loop))


def _compiled(*arguments: object) -> Callable[[Loop], Loop]:
    """Compile at once, so everything that a loop calls must stand above it."""

    def compile_loop(loop: Loop) -> Loop:
        try:
            return cast(Loop, _jit(arguments, cache=True)(loop))
        except Exception:  # Numba's cache has no folder, no room or a damaged file. It only saves time.
            with suppress(Exception):
                _jit(cache=True)(loop).recompile()  # Empties it, so that the next run can fill it.
            return cast(Loop, _jit(arguments)(loop))

    return compile_loop


@_inlined
def _whole_lanes(count: int) -> int:
    return (count + _LANES - 1) & -_LANES


@_inlined
def _aligned(rows: int, columns: int) -> Floats:
    """Return zeros that start on a cache line."""
    room = np.zeros(rows * columns + _LANES, np.float32)
    start = -(np.int64(room.ctypes.data) // room.itemsize) % _LANES
    return room[start : start + rows * columns].reshape(rows, columns)


@_inlined
def _five(table: Floats, row: int, at: np.uint64) -> tuple[np.float32, ...]:
    b, c, d, e = at + _index(1), at + _index(2), at + _index(3), at + _index(4)
    return table[row, at], table[row, b], table[row, c], table[row, d], table[row, e]


@_inlined
def _plus(total: np.float32, a: tuple[np.float32, ...], b: tuple[np.float32, ...]) -> np.float32:
    return total + a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3] + a[4] * b[4]


@_inlined
def _convolve(planes: Floats, pitch: int, filters: Floats, bias: Floats, sums: Floats) -> None:
    size = _index(_whole_lanes(sums.shape[1]))  # It is already, but the compiler must see that.
    for one in range(GROUP):
        start = bias[one]
        for i in range(size):
            sums[one, i] = start
    for channel in range(_index(len(planes))):
        for y in range(SIDE):
            row = channel * _index(SIDE * SIDE) + _index(y * SIDE)
            a, b = _five(filters, 0, row), _five(filters, 1, row)
            c, d = _five(filters, 2, row), _five(filters, 3, row)
            for i in range(size):
                pixels = _five(planes, channel, _index(y * pitch) + i)
                sums[0, i], sums[1, i] = _plus(sums[0, i], a, pixels), _plus(sums[1, i], b, pixels)
                sums[2, i], sums[3, i] = _plus(sums[2, i], c, pixels), _plus(sums[3, i], d, pixels)


@_inlined
def _pool(sums: Floats, height: int, width: int, outputs: Floats, winners: Winners) -> None:
    pitch = width + _MARGIN
    for y in range(height if width % 2 else 0):  # A window at the edge sees its pixels twice.
        sums[y * pitch + width] = sums[y * pitch + width - 1]
    for y in range(len(outputs)):
        upper, lower = _index(2 * y * pitch), _index(min(2 * y + 1, height - 1) * pitch)
        for x in range(_index(outputs.shape[1])):
            left, right = x + x, x + x + _index(1)
            a, b, c, d = sums[upper + left], sums[upper + right], sums[lower + left], sums[lower + right]
            top, bottom = max(a, b), max(c, d)
            outputs[y, x] = best = max(top, bottom, np.float32(0))
            is_lower = bottom > top  # No branch from here on could be predicted.
            is_right = (is_lower & (d > c)) | ((not is_lower) & (b > a))
            winners[y, x] = _NOBODY * (best == 0) + 2 * is_lower + is_right


@_compiled(_IMAGES, _IMAGES, _BIAS, _IMAGES, _WINNERS)
def forward(images: Floats, filters: Floats, bias: Floats, outputs: Floats, winners: Winners) -> None:
    """Write each window's largest sum, or 0, and its place. As in torch, the first of equal sums wins."""
    count, channels, height, width = images.shape
    pitch = width + _MARGIN  # One row's right margin is the next one's left.
    size = _whole_lanes(height * pitch)
    planes, sums = np.zeros((channels, size + SIDE * pitch + SIDE), np.float32), _aligned(GROUP, size)
    rows = filters.reshape(len(filters), -1)
    for image in range(count):
        for channel in range(channels):
            for y in range(height):
                for x in range(_index(width)):
                    planes[channel, _index((y + _MARGIN) * pitch + _MARGIN) + x] = images[image, channel, y, x]
        for first in range(0, len(filters), GROUP):
            _convolve(planes, pitch, rows[first:], bias[first:], sums)
            for one in range(GROUP):
                _pool(sums[one], height, width, outputs[image, first + one], winners[image, first + one])


@_inlined
def _list_winners(
    winners: Winners, gradient: Floats, across: int, down: int, places: NDArray[np.uint64], values: Floats
) -> np.uint64:
    """Write where each winner's patch starts and its gradient, then a group of zeros. Return how many won."""
    live = _index(0)
    for y in range(winners.shape[0]):
        for x in range(winners.shape[1]):
            winner = np.int64(winners[y, x])
            places[live] = (2 * x + (winner & 1)) * across + (2 * y + (winner >> 1 & 1)) * down
            values[live] = gradient[y, x]
            live += _index(winner < _NOBODY)  # A branch here could not be predicted.
    for at in range(GROUP):
        values[live + _index(at)] = 0
    return live


@_inlined
def _unfold(image: Floats, line: Floats, strips: Floats) -> None:
    """Write, for each column, the five around it from top to bottom. Every pixel's patch is then one run of memory."""
    channels, height, width = image.shape
    line.fill(0)
    for y in range(height):
        for channel in range(channels):
            for x in range(width):
                line[_index((x + _MARGIN) * channels + channel)] = image[channel, y, x]
        for x in range(width):
            start = _index((x * (height + 2 * _MARGIN) + y + _MARGIN) * SIDE * channels)
            for i in range(_index(SIDE * channels)):
                strips[start + i] = line[_index(x * channels) + i]


@_inlined
def _fold(strips: Floats, line: Floats, image: Floats) -> None:
    """The transpose of `_unfold`. It leaves the strips empty."""
    channels, height, width = image.shape
    for y in range(height):
        line.fill(0)
        for x in range(width):
            start = _index((x * (height + 2 * _MARGIN) + y + _MARGIN) * SIDE * channels)
            for i in range(_index(SIDE * channels)):
                line[_index(x * channels) + i] += strips[start + i]
        for channel in range(channels):
            for x in range(width):
                image[channel, y, x] = line[_index((x + _MARGIN) * channels + channel)]
    strips.fill(0)


@_compiled(_IMAGES, _IMAGES, _WINNERS, _IMAGES, _IMAGES)
def backward(
    images: Floats, filters: Floats, winners: Winners, gradient: Floats, to_images: Floats
) -> tuple[Floats, Floats]:
    """Return the gradients of the filters and the bias, and write the images' unless `to_images` is empty."""
    count, channels, height, width = images.shape
    run = SIDE * channels
    across = run * (height + 2 * _MARGIN)
    patch = 2 * _whole_lanes((SIDE * run + 1) // 2)  # Past its true end, the filters' rows hold zeros.
    rows, to_rows, to_bias = _aligned(len(filters), patch), _aligned(len(filters), patch), _aligned(1, len(filters))[0]
    for one, channel, y, x in np.ndindex(filters.shape):
        rows[one, y * run + x * channels + channel] = filters[one, channel, y, x]
    strips, to_strips = _aligned(1, width * across + patch)[0], _aligned(1, width * across + patch)[0]
    line = np.zeros((width + 2 * _MARGIN) * channels, np.float32)
    places, values = np.zeros(winners[0, 0].size + GROUP, _index), np.zeros(winners[0, 0].size + GROUP, np.float32)
    for image in range(count):
        _unfold(images[image], line, strips)
        for one in range(len(filters)):
            live = _list_winners(winners[image, one], gradient[image, one], across, run, places, values)
            for at in range(0, live, GROUP):
                a, b, c, d = places[at], places[at + 1], places[at + 2], places[at + 3]
                p, q, r, s = values[at], values[at + 1], values[at + 2], values[at + 3]
                to_bias[one] += p + q + r + s
                for i in range(_index(patch)):
                    to_rows[one, i] += p * strips[a + i] + q * strips[b + i] + r * strips[c + i] + s * strips[d + i]
            for at in range(live * _index(len(to_images) > 0)):
                a, p = places[at], values[at]
                for i in range(_index(patch)):
                    to_strips[a + i] += p * rows[one, i]
        if len(to_images):
            _fold(to_strips, line, to_images[image])
    to_filters = np.empty_like(filters)
    for one, channel, y, x in np.ndindex(filters.shape):
        to_filters[one, channel, y, x] = to_rows[one, y * run + x * channels + channel]
    return to_filters, to_bias
