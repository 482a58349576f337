"""Checking digests on spare CPUs, before the arrays are needed.

This only saves time. An array that fails here stays unverified, so whoever reads it gets the error.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Self

from flaudit.roundlog.reader import RoundLog
from flaudit.support.cpus import usable_cpus

_WORTHWHILE = 2**16  # Values in a model. With fewer, threads would mostly wait for Python's lock.
_MAX_THREADS = 8  # Together they hash faster than a disk reads.


class HashingAhead:
    """Threads that verify rounds. Use it as a context manager, inside the log's."""

    def __init__(self, log: RoundLog, threads: int | None = None) -> None:
        self._log = log
        count = 0 if log.layout.size < _WORTHWHILE else usable_cpus() if threads is None else threads
        self._pool = ThreadPoolExecutor(min(count, _MAX_THREADS)) if count else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self, numbers: Iterable[int]) -> list[Future[None]]:
        """Begin on the arrays of these rounds, in order."""
        pool, log = self._pool, self._log
        return (
            [pool.submit(log.check, stored) for number in numbers for stored in log.round_arrays(number)]
            if pool
            else []
        )

    def rounds(self) -> Iterator[int]:
        """Yield each round's number once it is hashed, and hash the next meanwhile, so that the disk is read once."""
        numbers = list(self._log.rounds)
        pending = self.start(numbers[:1])
        for at, number in enumerate(numbers, 1):
            current, pending = pending, self.start(numbers[at : at + 1])
            wait(current)
            yield number

    def stop(self) -> None:
        """Finish the arrays in hand, and drop the rest."""
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
