"""The pass that asks no question: a short profile of each update, kept while the log grows. It needs no torch."""

import hashlib
import math
from collections.abc import Collection, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cache, cached_property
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

_PROFILE = 2
"""Raise it whenever a row's numbers change."""
_SIDE, _WINDOW = 24, 768  # A window's usual number of rows, and its values.
_UNITS, _MIXES = 256, 8
_ANSWERS, _FEATURES = 32, 48  # The corner of the last layer that is kept.
NEAR = 12  # Stretches.
_WORTH_THREADS = 10**5  # Parameters. With fewer, threads would only queue for Python's lock.


class Profiles(NamedTuple):
    """A finished pass. The first row of each stretch describes the model that it starts from.

    A row has the vector's `norm`, which is infinite if the vector is not finite; its `sketch`; its `window`, which is
    a few small grids of its values; and its `head`, a corner of the last layer with the bias as one more column.
    An update's row also has its `inputs`: a few random mixes of the largest matrix's rows, and so of what that matrix
    was fed. Its `layers` and its `balance` say what it does to the weights that it starts from.

    Attributes:
        log: The log.
        stretches: Those that were read. Rounds after the last stored model make one too.
        rows: Those of the stretches.
        grids: The shapes that a window is made of.
    """

    log: RoundLog
    stretches: list[Stretch]
    rows: Rows
    grids: list[tuple[int, ...]]


def profiles_of(log: RoundLog, cache_dir: Path | None, threads: int | None, scheduler: str | None) -> Profiles:
    """Return the profiles. Only rounds that are new, or whose files were written to, are read."""
    return _kept(log, _all_stretches(log), [], cache_dir, threads, scheduler)


def profiles_near(log: RoundLog, rounds: Collection[int], cache_dir: Path | None, threads: int | None) -> Profiles:
    """Return the profiles of just the few stretches that lie nearest to some rounds."""
    wanted, row = np.array(list(rounds)), 0

    def distance(stretch: Stretch) -> tuple[int, int]:
        return int(np.maximum(stretch.before + 1 - wanted, wanted - stretch.after).clip(min=0).min()), -stretch.row

    nearest = []
    for stretch in sorted(sorted(_all_stretches(log), key=distance)[:NEAR]):
        nearest.append(stretch._replace(row=row))
        row = nearest[-1].rows.stop
    return _kept(log, nearest, [stretch.after for stretch in nearest], cache_dir, threads, None)


def _kept(
    log: RoundLog,
    stretches: list[Stretch],
    name: list[int],
    cache_dir: Path | None,
    threads: int | None,
    scheduler: str | None,
) -> Profiles:
    profiler, count = _Profiler(log), stretches[-1].rows.stop if stretches else 1
    identity = [_PROFILE, str(log.path.resolve()), profiler.seed, *name]
    with ExitStack() as stack:
        file = stack.enter_context(closing(RowFile(folder_for(log, cache_dir), identity, profiler.row_type, count)))
        keys = _keys_of(log, stretches)
        missing = [
            part
            for part in parts_of(keys)
            if not ((file.rows["key"][part.rows] == keys[part.stretch]).all() and file.has(part.rows))
        ]
        for part, rows in stack.enter_context(closing(_read(log, profiler, missing, threads, scheduler))):
            rows["key"] = keys[part.stretch]
            file.put(part.row, rows)
    return Profiles(log, stretches, file.rows, [grid.shape for grid in profiler.grids])


def _all_stretches(log: RoundLog) -> list[Stretch]:
    stretches, last = stretches_of(log, log.checkpoints[-1]), max(log.rounds)
    if (before := stretches[-1].after) < last:
        size = log.rounds.stored_until(last) - log.rounds.stored_until(before)
        stretches.append(Stretch(before, last, stretches[-1].rows.stop, size))
    return stretches[1:]


def _read(
    log: RoundLog, profiler: "_Profiler", parts: list[Part], threads: int | None, scheduler: str | None
) -> Generator[tuple[Part, Rows], None, None]:
    threads = threads or max(1, min(usable_cpus(), log.layout.parameter_count // _WORTH_THREADS))
    with (
        threadpool_limits(1, "blas"),
        cluster_executor(scheduler) if scheduler else ThreadPoolExecutor(threads) as pool,
    ):
        yield from results_of(pool, profiler.rows_of, parts, "screening")


def _keys_of(log: RoundLog, stretches: list[Stretch]) -> dict[Stretch, int]:
    """Each record holds the digest of the one before, so a stretch's last stands for all that it rests on."""
    mark = cache(lambda number: log.source.fingerprint(f"{names.ROUNDS}/{names.round_folder(number)}"))
    marks = ((stretch, [mark(at) for at in (stretch.before, *stretch.recorded(log))]) for stretch in stretches)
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
        self._layers, largest = [matrices[0], self._largest, self._last_layer], self._largest
        inputs, outputs = (largest.rows, largest.columns) if largest.is_table else (largest.columns, largest.rows)
        self._mixes = rng.standard_normal((_MIXES, min(outputs, _UNITS)), np.float32)
        head = min(self._last_layer.rows, _ANSWERS), min(self._last_layer.columns, _FEATURES) + 1
        numbers = [("key", "<i8"), ("norm", "<f8"), ("layers", "<f4", (3, 3)), ("balance", "<f4", (2,))]
        vectors = [("sketch", "<f4", (self._sketch.width,)), ("window", "<f4", self._window.shape)]
        matrix_fields = [("head", "<f4", head), ("inputs", "<f2", (_MIXES, min(BUCKETS, inputs)))]
        self.row_type = np.dtype([*numbers, *vectors, *matrix_fields, ("checksum", "<u4")])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_log"}

    @np.errstate(all="ignore")  # Updates may be anything.
    def rows_of(self, part: Part) -> Rows:
        log, rows = self._log, np.zeros(part.rows.stop - part.row, self.row_type)
        start = log.model(part.stretch.before)
        if part.has_step:
            self._describe(rows[0], start)
        layers = [(layer, held := layer.of(start)[:_UNITS], length(held)) for layer in self._layers]
        for sent in part.updates(log):
            row, update = rows[sent.row - part.row], log.update(sent.round, sent.position)
            if self._describe(row, update):
                row["layers"] = [_growth(layer.of(update)[:_UNITS], held, size) for layer, held, size in layers]
                row["balance"], row["inputs"] = self._balance(update, start), self._inputs(update)
        return rows

    def _describe(self, row: np.void, vector: Vector) -> bool:
        """Write what models and updates both have, and return whether the vector is finite and not absurdly long."""
        norm, sketch = 0.0, np.zeros(self._sketch.width, np.float32)
        for at, span in enumerate(self._sketch.spans):
            norm, sketch = math.hypot(norm, length(vector[span])), sketch + self._sketch.of_piece(at, vector[span])
        if is_finite := norm < 1e15:
            row["sketch"], row["window"] = sketch, vector[self._window]
            row["head"][:, :-1] = self._last_layer.of(vector)[:_ANSWERS, :_FEATURES]
            row["head"][:, -1] = vector[bias][:_ANSWERS] if (bias := self._last_layer.bias) else 0
        row["norm"] = norm if is_finite else np.inf
        return is_finite

    def _inputs(self, update: Vector) -> Vector:
        matrix = self._largest.of(update)
        mixed = self._mixes @ (matrix.T if self._largest.is_table else matrix)[:_UNITS]
        if (width := mixed.shape[1]) > BUCKETS:
            mixed = np.pad(mixed, [(0, 0), (0, -width % BUCKETS)]).reshape(_MIXES, -1, BUCKETS).sum(axis=1)
        scaled: Vector = mixed * (mixed.size**0.5 / size) if (size := length(mixed)) > 1e-30 else mixed
        return scaled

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


def _growth(moved: Vector, held: Vector, held_length: float) -> tuple[float, float, float]:
    """Return a layer's length, its cosine with the weights, and that between its units' growth and their energy."""
    energies, growth = np.vecdot(moved, moved).astype(np.float64), np.vecdot(moved, held).astype(np.float64)
    size = np.sqrt(energies.sum())
    return (
        size,
        growth.sum() / (size * held_length),
        growth @ energies / np.sqrt(growth @ growth * (energies @ energies)),
    )


def _matrices(layout: Layout) -> Iterator[_Matrix]:
    """A matrix's bias is the tensor after it, if that has one value for each row."""
    spans = {span.start: span for span in layout.spans.values()}
    for span, rows in matrices_of(layout):
        after = spans.get(span.stop)
        yield _Matrix(span, rows, after if after and after.stop - after.start == rows else None)
