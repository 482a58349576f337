"""Checking digests on spare CPUs, before the arrays are needed.

This only saves time. An array that fails stays unverified, so whoever reads it gets the error.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Self

from flaudit.roundlog.arrays import AnyArray
from flaudit.roundlog.reader import RoundLog
from flaudit.support.cpus import usable_cpus

_WORTHWHILE = 2**16  # Values in a model. With fewer, threads would mostly wait for Python's lock.
_MAX_THREADS = 8  # Together they hash faster than a disk reads.
_MAPPED = 2 * _MAX_THREADS  # Each mapping holds a file open.


class HashingAhead:
    """Threads that verify rounds. Use it as a context manager, inside the log's."""

    def __init__(self, log: RoundLog, threads: int | None = None) -> None:
        self._log = log
        count = 0 if log.layout.size < _WORTHWHILE else usable_cpus() if threads is None else threads
        self._pool = ThreadPoolExecutor(min(count, _MAX_THREADS)) if count else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)

    def start(self, numbers: Iterable[int]) -> list[Future[None]]:
        """Begin on the arrays of these rounds, in order."""
        arrays = (stored for number in numbers for stored in self._log.round_arrays(number))
        return [self._pool.submit(self._log.check, stored) for stored in arrays] if self._pool else []

    def rounds(self) -> Iterator[int]:
        """Yield each round's number once it is hashed, and hash the next meanwhile, so that the disk is read once."""
        numbers = list(self._log.rounds)
        pending = self.start(numbers[:1])
        for at, number in enumerate(numbers, 1):
            current, pending = pending, self.start(numbers[at : at + 1])
            wait(current)
            yield number

    def values(self) -> Iterator[AnyArray]:
        """Yield each of the log's arrays, in the mapping that was hashed: a new one costs more than writing it out."""
        if self._pool is None:
            yield from map(self._log.read, self._log.arrays())
            return
        pending = deque[Future[AnyArray]]()
        for stored in self._log.arrays():
            pending.append(self._pool.submit(self._log.read, stored))
            if len(pending) == _MAPPED:
                yield pending.popleft().result()
        yield from (read.result() for read in pending)
