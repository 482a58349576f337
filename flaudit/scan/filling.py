"""The pass over the log: a map over its parts, on this machine's threads or on a cluster."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from functools import partial
from itertools import groupby, islice
from timeit import timeit
from typing import NamedTuple

import numpy as np

from flaudit.aggregation import Vector, length
from flaudit.behaviour.probe import Probe
from flaudit.model.workers import threads_per_operation, worker_pool
from flaudit.roundlog import RoundLog
from flaudit.scan.cache import RowFile
from flaudit.scan.rows import PROJECTED, SURVEYED, Part, Stretch, parts_of, survey_of
from flaudit.scan.scanner import Scanner, Task
from flaudit.scan.sketch import layers_of
from flaudit.scan.tasks import results_of
from flaudit.support.cpus import usable_cpus

_HASHED_A_SECOND = 2e9  # Bytes.
_TASKS, _JOINED = 256, 32
"""Where there are more stretches than that, up to so many parts make one task, which costs as much as a small round."""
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
        released = log.model(stretches[-1].after)
        scanner = Scanner(log, released, [question.probe for question in questions], with_pushes=with_pushes)
        vectors = np.empty((len(questions), log.layout.size), np.float32)
        for vector, question in zip(vectors, questions, strict=True):
            vector[:] = _begin(question, log)
        executor = cluster or stack.enter_context(worker_pool(threads or _useful_threads(questions[0].probe, released)))

        def fill(description: str, tasks: Sequence[Task], is_survey: bool) -> None:
            for file in files if tasks else ():  # New rows have no resemblance.
                head = file.rows[:1].copy()
                head["progress"] = SURVEYED
                file.put(0, head)
            measure = partial(scanner.rows_of, directions=vectors, is_survey=is_survey)
            for task, measured in results_of(executor, measure, tasks, description):
                if measured.sizes is not None:
                    sizes.put(task.rows.start, measured.sizes)
                for file, rows in zip(files, measured.answers, strict=True):
                    if not file.has(task.rows, SURVEYED if is_survey else PROJECTED):  # Others may be judging those.
                        file.put(task.rows.start, rows)

        before_reading()
        fill("surveying", list(_lacking(sizes, files, survey_of(stretches), SURVEYED)), is_survey=True)
        if missing := list(_lacking(sizes, files, stretches, PROJECTED)):
            for vector, question in zip(vectors, questions, strict=True):
                vector[:] = question.direction_of(vector)
            fill("scanning", missing, is_survey=False)


def _lacking(sizes: RowFile, files: Sequence[RowFile], stretches: Sequence[Stretch], progress: int) -> Iterator[Task]:
    """Yield the tasks that bring the rows of some stretches so far."""
    skipped = end = 0

    def state(part: Part) -> tuple[int, bool, bool, bool]:
        """Parts have the same if they are neighbours, and have come equally far."""
        nonlocal skipped, end
        skipped, end = skipped + part.row - end, part.rows.stop
        is_begun = all(file.has(part.rows) for file in files)
        is_done = is_begun and all(file.has(part.rows, progress) for file in files)
        return skipped, sizes.has(part.rows), is_begun, is_done

    joined = min(_JOINED, 1 + len(stretches) // _TASKS)
    for (_, has_sizes, is_begun, is_done), alike in groupby(parts_of(stretches), state):
        while not (has_sizes and is_done) and (parts := list(islice(alike, joined))):
            span = slice(parts[0].row, parts[-1].rows.stop)
            yield Task(parts, not has_sizes, [file.rows[span] for file in files] if is_begun else None)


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


def _useful_threads(probe: Probe, weights: Vector) -> int:
    """Return how many threads can be kept busy. On a tiny model, they would only queue for Python's lock."""
    unlocked = weights.nbytes / _HASHED_A_SECOND
    if unlocked < usable_cpus() * _LOCKED_SECONDS:
        unlocked += timeit(partial(probe.outputs, weights), timer=time.thread_time, number=1)
    return max(1, min(usable_cpus(), int(unlocked / _LOCKED_SECONDS)))
