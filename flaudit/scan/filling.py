"""The pass over the log: a map over its parts, on this machine's threads or on a cluster."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from functools import partial
from itertools import chain
from timeit import timeit

import numpy as np

from flaudit.aggregation import Vector
from flaudit.behaviour.probe import Probe
from flaudit.model.workers import threads_per_operation, worker_pool
from flaudit.roundlog import RoundLog
from flaudit.scan.cache import ScanFile
from flaudit.scan.rows import Part, Rows, Stretch, parts_of, survey_of
from flaudit.scan.scanner import Scanner
from flaudit.support.cpus import usable_cpus
from flaudit.support.progress import tracked

_HASHED_A_SECOND = 2e9  # Bytes.
_QUEUED = 2**13  # Parts. Each waiting task takes a few kilobytes.
_LOCKED_SECONDS = 4e-4  # About how much Python each update takes.


def fill_scan(
    file: ScanFile,
    log: RoundLog,
    stretches: Sequence[Stretch],
    probe: Probe,
    directions_of: Callable[[Vector], Vector],
    threads: int | None,
    cluster: Executor | None,
    before_reading: Callable[[], None],
) -> bool:
    """Write every row that the file lacks, and return whether there was any.

    Only this process writes, so workers need not see the file.
    A survey of some stretches comes first. Then `directions_of` turns the questions' gradients into the vectors
    on which every change is projected. Only the surveyed stretches are read twice.
    `before_reading` is called when the preparations, which keep just one CPU busy, are over.
    """
    with threads_per_operation(1), ExitStack() as stack:
        scanner, gradients = Scanner(log, probe, file.row_type), probe.gradients()
        executor = cluster or stack.enter_context(worker_pool(threads or _useful_threads(probe)))

        def begin(wanted: Sequence[Part], directions: Vector | None) -> Iterator[Rows]:
            begun = [file.rows[part.rows] if file.has(part.rows) else None for part in wanted]
            return executor.map(partial(scanner.rows_of, directions=directions), wanted, begun)

        def fill(description: str, wanted: Sequence[Part], directions: Vector | None) -> None:
            results = chain.from_iterable(
                begin(wanted[at : at + _QUEUED], directions) for at in range(0, len(wanted), _QUEUED)
            )
            for part, rows in zip(wanted, tracked(results, description, len(wanted)), strict=True):
                file.put(part.row, rows)

        # Another gradient means another model behind the same --model name, so no row can be kept.
        head = scanner.head(gradients[0])
        if not (file.has(slice(0, 1)) and np.array_equal(file.rows["sketch"][:1], head["sketch"])):
            file.clear()
            file.put(0, head)
        before_reading()
        fill("surveying", [part for part in parts_of(survey_of(stretches)) if not file.has(part.rows)], None)
        if missing := [part for part in parts_of(stretches) if not file.is_finished(part.rows)]:
            fill("scanning", missing, directions_of(gradients))
        return bool(missing)


def _useful_threads(probe: Probe) -> int:
    """Return how many threads can be kept busy. On a tiny model, they would only queue for Python's lock."""
    weights = probe.released.numpy()
    probe.outputs(weights)  # The first run also checks the graph's cost.
    unlocked = (
        timeit(partial(probe.outputs, weights), timer=time.thread_time, number=1) + weights.nbytes / _HASHED_A_SECOND
    )
    return max(1, min(usable_cpus(), int(unlocked / _LOCKED_SECONDS)))
