"""Handing parts of a log to workers, on this machine or on others. It needs no torch."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from itertools import chain
from pathlib import Path
from typing import TypeVar

from threadpoolctl import threadpool_limits

from flaudit.errors import InvalidInputError
from flaudit.roundlog import RoundLog
from flaudit.support.progress import tracked

Task = TypeVar("Task")
Result = TypeVar("Result")
_QUEUED = 2**13  # Each task takes a few kilobytes while it waits.


def results_of(
    executor: Executor, work: Callable[[Task], Result], tasks: Sequence[Task], description: str
) -> Iterator[tuple[Task, Result]]:
    """Yield each task with its result, in order, and show the progress."""
    batches = (executor.map(work, tasks[at : at + _QUEUED]) for at in range(0, len(tasks), _QUEUED))
    return zip(tasks, tracked(chain.from_iterable(batches), description, len(tasks)), strict=True)


def reopened(path: Path, owner: object, is_same: Callable[[RoundLog], bool]) -> RoundLog:
    """Open a log in a worker's process, for as long as its owner lives."""
    threadpool_limits(1, "blas")
    log = RoundLog(path)
    weakref.finalize(owner, log.close)
    if not is_same(log):
        raise InvalidInputError(f"a worker finds another log at {path}")
    return log
