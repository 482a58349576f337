"""The pass that asks no question: a short profile of each update, kept while the log grows. It needs no torch."""

import hashlib
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from flaudit.aggregation import Vector, length
from flaudit.cluster import cluster_executor
from flaudit.roundlog import Layout, RoundLog, names
from flaudit.scan.cache import RowFile, folder_for
from flaudit.scan.rows import Part, Rows, Stretch, parts_of, stretches_of
from flaudit.scan.sketch import BUCKETS, CountSketch, matrices_of
from flaudit.scan.tasks import reopened, results_of
from flaudit.support.cpus import usable_cpus

_PROFILE = 1
"""Raise it whenever a row's numbers change."""
_SIDE, _WINDOW = 24, 768  # A window's usual number of rows, and its values.
_UNITS = 256
_WORTH_THREADS = 10**5  # Parameters. With fewer, threads would only queue for Python's lock.


class Profiles(NamedTuple):
    """A finished pass. The first row of each stretch describes the model that it starts from.

    A row has the vector's `norm`, which is infinite if the vector is not finite; its `sketch`; and its `window`,
    which is a few small grids of its values. An update's row also says how its energy is spread over the `inputs`
    of the largest matrix, what its `agreement` with the last layer is, and has the two numbers of its `balance`.

    Attributes:
        log: The log.
        stretches: They cover all of its rounds, also those after the last stored model.
        rows: Mapped from a file.
        grids: The shapes that a window is made of.
    """

    log: RoundLog
    stretches: list[Stretch]
    rows: Rows
    grids: list[tuple[int, ...]]


def profiles_of(log: RoundLog, cache_dir: Path | None, threads: int | None, scheduler: str | None) -> Profiles:
    """Return the profiles. Only rounds that are new, or whose files were written to, are read."""
    stretches, last = stretches_of(log, log.checkpoints[-1]), max(log.rounds)
    if (before := stretches[-1].after) < last:
        size = log.rounds.stored_until(last) - log.rounds.stored_until(before)
        stretches.append(Stretch(before, last, stretches[-1].rows.stop, size))
    profiler, count = _Profiler(log), stretches[-1].rows.stop
    identity = [_PROFILE, str(log.path.resolve()), profiler.seed]
    with ExitStack() as stack:
        file = stack.enter_context(closing(RowFile(folder_for(log, cache_dir), identity, profiler.row_type, count)))
        keys = _keys_of(log, stretches[1:])
        missing = [
            part
            for part in parts_of(keys)
            if not ((file.rows["key"][part.rows] == keys[part.stretch]).all() and file.has(part.rows))
        ]
        stack.enter_context(threadpool_limits(1, "blas"))
        threads = threads or max(1, min(usable_cpus(), log.layout.parameter_count // _WORTH_THREADS))
        executor = stack.enter_context(cluster_executor(scheduler) if scheduler else ThreadPoolExecutor(threads))
        for part, rows in results_of(executor, profiler.rows_of, missing, "screening"):
            rows["key"] = keys[part.stretch]
            file.put(part.row, rows)
    return Profiles(log, stretches[1:], file.rows, [grid.shape for grid in profiler.grids])


def _keys_of(log: RoundLog, stretches: list[Stretch]) -> dict[Stretch, int]:
    """Each record holds the digest of the one before, so a stretch's last stands for all that it rests on."""
    files = {number: log.source.fingerprint(f"{names.ROUNDS}/{names.round_folder(number)}") for number in log.rounds}
    marks = ((stretch, [files[at] for at in (stretch.before, *stretch.recorded(log))]) for stretch in stretches)
    return {stretch: int(_digest(log, stretch.after, *texts)[:15], 16) for stretch, texts in marks}


def _digest(log: RoundLog, number: int, *texts: str) -> str:
    return hashlib.sha256(log.rounds[number].to_json() + " ".join(texts).encode()).hexdigest()


class _Profiler:
    """Turns parts of the log into rows. A pickled copy opens the log for itself."""

    def __init__(self, log: RoundLog) -> None:
        self._log, self._path, self._last = log, log.path.absolute(), max(log.rounds)
        self.seed, self._head = _digest(log, min(log.rounds)), _digest(log, self._last)
        self._count = log.layout.parameter_count
        self._sketch = CountSketch(self._count, self.seed)
        matrices = list(_matrices(log.layout)) or [_Matrix(slice(0, self._count), 1, None)]
        by_size = sorted(matrices, key=lambda matrix: -matrix.rows * matrix.columns)
        self._largest, self._last_layer, rng = by_size[0], matrices[-1], np.random.default_rng(int(self.seed, 16))
        shown = [*by_size[:2], *[matrices[-1]] * (matrices[-1] not in by_size[:2])]
        self.grids = [matrix.grid(rng) for matrix in shown]
        self._window = np.concatenate([grid.ravel() for grid in self.grids])
        self._pair = next((pair for pair in [*pairwise(matrices)][::-1] if pair[1].columns % pair[0].rows == 0), None)
        inputs = min(BUCKETS, self._largest.rows if self._largest.is_table else self._largest.columns)
        numbers = [("key", "<i8"), ("norm", "<f8"), ("agreement", "<f4"), ("balance", "<f4", (2,))]
        vectors = [("sketch", "<f4", (self._sketch.width,)), ("window", "<f4", self._window.shape)]
        self.row_type = np.dtype([*numbers, *vectors, ("inputs", "<f4", (inputs,)), ("checksum", "<u4")])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_log"}

    @np.errstate(all="ignore")  # Updates may be anything.
    def rows_of(self, part: Part) -> Rows:
        log, rows = self._log, np.zeros(part.rows.stop - part.row, self.row_type)
        start = log.model(part.stretch.before)
        if part.has_step:
            self._describe(rows[0], start)
        answers = self._last_layer.of(start)[:_UNITS]
        answers = answers - answers.mean(axis=0) * (len(answers) > 1)  # What all answers share decides nothing.
        for sent in part.updates(log):
            row, update = rows[sent.row - part.row], log.update(sent.round, sent.position)
            if self._describe(row, update):
                moved = self._last_layer.of(update)[:_UNITS]
                row["agreement"] = np.vdot(moved, answers) / np.float64(length(moved) * length(answers))
                row["balance"], row["inputs"] = self._balance(update, start), self._inputs(update)
        return rows

    def _describe(self, row: np.void, vector: Vector) -> bool:
        """Write what models and updates both have, and return whether the vector is finite and not absurdly long."""
        norm, sketch = 0.0, np.zeros(self._sketch.width, np.float32)
        for at, span in enumerate(self._sketch.spans):
            norm, sketch = math.hypot(norm, length(vector[span])), sketch + self._sketch.of_piece(at, vector[span])
        if is_finite := norm < 1e15:
            row["sketch"], row["window"] = sketch, vector[self._window]
        row["norm"] = norm if is_finite else np.inf
        return is_finite

    def _inputs(self, update: Vector) -> Vector:
        matrix = self._largest.of(update)
        energies = np.einsum("ij,ij->i" if self._largest.is_table else "ij,ij->j", matrix, matrix)
        folded: Vector = np.bincount(np.arange(len(energies)) % BUCKETS, energies).astype(np.float32)
        folded /= folded.mean()
        return np.nan_to_num(folded, copy=False)

    def _balance(self, update: Vector, start: Vector) -> tuple[float, float]:
        """Return the size and the cosine of the update's first-order effect on the balance, against its second-order.

        Gradient descent keeps each unit's squared incoming weights minus its squared outgoing ones (Du et al., 2018),
        so the two effects nearly cancel. Multiplying an update afterwards divides the size and may turn the cosine.
        """
        if self._pair is None:
            return np.nan, np.nan
        (moved_in, moved_out), (held_in, held_out) = self._sides(update), self._sides(start)
        first = 2 * (np.vecdot(moved_in, held_in) - np.einsum("iuj,iuj->u", moved_out, held_out))
        incoming, outgoing = np.vecdot(moved_in, moved_in), np.einsum("iuj,iuj->u", moved_out, moved_out)
        if bias := self._pair[0].bias:
            step = update[bias][:_UNITS]
            first, incoming = first + 2 * step * start[bias][:_UNITS], incoming + step**2
        size, second = np.float64(length(first)), incoming - outgoing
        return size / length(incoming + outgoing), -(first @ second) / (size * length(second))

    def _sides(self, vector: Vector) -> Iterator[Vector]:
        if self._pair is not None:
            before, after = self._pair
            yield before.of(vector)[:_UNITS]
            yield after.of(vector).reshape(after.rows, before.rows, -1)[:, :_UNITS]

    @cached_property
    def _log(self) -> RoundLog:
        """The constructor sets it, so this runs only in a copy. The log may have grown meanwhile."""
        return reopened(
            self._path, self, lambda log: self._last in log.rounds and _digest(log, self._last) == self._head
        )


class _Matrix(NamedTuple):
    span: slice
    rows: int
    bias: slice | None

    @property
    def columns(self) -> int:
        return int(self.span.stop - self.span.start) // self.rows

    @property
    def is_table(self) -> bool:
        """Whether it looks like a table of embeddings, in which the input picks a row."""
        return self.rows > max(200, 4 * self.columns)

    def of(self, vector: Vector) -> Vector:
        return vector[self.span].reshape(self.rows, -1)

    def grid(self, rng: np.random.Generator) -> Rows:
        """Return the places of its first rows at some random columns."""
        rows = min(self.rows, max(_SIDE, _WINDOW // self.columns))
        columns = np.sort(rng.choice(self.columns, min(self.columns, _WINDOW // rows), replace=False))
        places: Rows = self.span.start + self.columns * np.arange(rows)[:, None] + columns
        return places


def _matrices(layout: Layout) -> Iterator[_Matrix]:
    """A matrix's bias is the tensor after it, if that has one value for each row."""
    spans = {span.start: span for span in layout.spans.values()}
    for span, rows in matrices_of(layout):
        after = spans.get(span.stop)
        yield _Matrix(span, rows, after if after and after.stop - after.start == rows else None)
