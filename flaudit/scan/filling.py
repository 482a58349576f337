"""The pass over the log: a map over its parts, on this machine's threads or on a cluster."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from functools import partial
from itertools import chain
from timeit import timeit
from typing import NamedTuple

import numpy as np

from flaudit.aggregation import Vector, length
from flaudit.behaviour.probe import Probe
from flaudit.model.workers import threads_per_operation, worker_pool
from flaudit.roundlog import RoundLog
from flaudit.scan.cache import RowFile
from flaudit.scan.rows import PROJECTED, SURVEYED, Part, Rows, Stretch, parts_of, survey_of
from flaudit.scan.scanner import Measured, Scanner
from flaudit.scan.sketch import layers_of
from flaudit.support.cpus import usable_cpus
from flaudit.support.progress import tracked

_HASHED_A_SECOND = 2e9  # Bytes.
_QUEUED = 2**13  # Parts, times questions. Each takes a few kilobytes while it waits.
_LOCKED_SECONDS = 4e-4  # About how much Python each update takes.


class Question(NamedTuple):
    """A behaviour, the file for its rows, and what turns its gradient into a direction once the survey is there."""

    probe: Probe
    file: RowFile
    direction_of: Callable[[Vector], Vector]


def fill_scan(
    sizes: RowFile,
    questions: Sequence[Question],
    log: RoundLog,
    stretches: Sequence[Stretch],
    *,
    with_pushes: bool,
    threads: int | None,
    cluster: Executor | None,
    before_reading: Callable[[], None],
) -> None:
    """Write every row that the files lack. Only this process writes, so workers need not see them.

    A survey of some stretches comes first. Each gradient then becomes the vector on which every change is
    projected, so only the surveyed stretches are read twice.
    `before_reading` is called when the preparations, which keep just one CPU busy, are over.
    """
    files = [question.file for question in questions]
    with threads_per_operation(1), ExitStack() as stack:
        scanner = Scanner(log, [question.probe for question in questions], with_pushes=with_pushes)
        vectors = [_begin(question, log) for question in questions]
        executor = cluster or stack.enter_context(worker_pool(threads or _useful_threads(questions[0].probe)))

        def lacking(wanted: Sequence[Stretch], progress: int) -> list[Part]:
            return [
                part
                for part in parts_of(wanted)
                if not sizes.has(part.rows) or not all(file.has(part.rows, progress) for file in files)
            ]

        def begun(part: Part) -> list[Rows] | None:
            return [file.rows[part.rows] for file in files] if all(file.has(part.rows) for file in files) else None

        def begin(parts: Sequence[Part], is_survey: bool) -> Iterator[Measured]:
            measure = partial(scanner.rows_of, directions=vectors, is_survey=is_survey)
            return executor.map(measure, parts, [not sizes.has(part.rows) for part in parts], map(begun, parts))

        def fill(description: str, parts: Sequence[Part], is_survey: bool) -> None:
            for file in files if parts else ():  # New rows have no resemblance.
                head = file.rows[:1].copy()
                head["progress"] = SURVEYED
                file.put(0, head)
            queued = max(1, _QUEUED // len(files))
            results = chain.from_iterable(
                begin(parts[at : at + queued], is_survey) for at in range(0, len(parts), queued)
            )
            for part, measured in zip(parts, tracked(results, description, len(parts)), strict=True):
                if measured.sizes is not None:
                    sizes.put(part.row, measured.sizes)
                for file, rows in zip(files, measured.answers, strict=True):
                    file.put(part.row, rows)

        before_reading()
        survey = survey_of(stretches)
        fill("surveying", lacking(survey, SURVEYED), is_survey=True)
        if missing := lacking(stretches, PROJECTED):
            for at, question in enumerate(questions):
                vectors[at] = question.direction_of(vectors[at])
            fill("scanning", missing, is_survey=False)


def _begin(question: Question, log: RoundLog) -> Vector:
    """Return a question's gradient. Another one means another model behind the same name, so no row can be kept."""
    file, gradient = question.file, question.probe.gradient()
    head = np.zeros(1, file.row_type)
    with np.errstate(over="ignore", invalid="ignore"):
        head["influence"] = [sum(length(gradient[span]) for span in spans) for spans in layers_of(log.layout)]
        head["effect"] = gradient.sum(dtype=np.float64)
    if not (
        file.has(slice(0, 1)) and all((file.rows[name][0] == head[name]).all() for name in ("influence", "effect"))
    ):
        file.clear()
        file.put(0, head)
    return gradient


def _useful_threads(probe: Probe) -> int:
    """Return how many threads can be kept busy. On a tiny model, they would only queue for Python's lock."""
    weights = probe.released.numpy()
    unlocked = weights.nbytes / _HASHED_A_SECOND
    if unlocked < usable_cpus() * _LOCKED_SECONDS:
        unlocked += timeit(partial(probe.outputs, weights), timer=time.thread_time, number=1)
    return max(1, min(usable_cpus(), int(unlocked / _LOCKED_SECONDS)))
