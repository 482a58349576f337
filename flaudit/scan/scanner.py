"""Turning one part of the log into its rows, in whichever process that is asked for."""

import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from flaudit.aggregation import Vector, length
from flaudit.behaviour.probe import Probe, by_question
from flaudit.errors import InvalidInputError
from flaudit.model.network import Network
from flaudit.roundlog import RoundLog
from flaudit.scan.rows import MEASURED, PROJECTED, Part, Rows
from flaudit.scan.sketch import CountSketch, matrices_of


class Scanner:
    """Measures changes of the weights on a behaviour. A pickled copy opens the log for itself."""

    def __init__(self, log: RoundLog, probe: Probe, row_type: np.dtype[np.void]) -> None:
        network = probe.network
        self._log, self._network, self._row_type = log, network, row_type
        self._path, self._digest, self._count = log.path.absolute(), log.digest, log.layout.parameter_count
        self._factory, self._device, self._source = network.factory, str(network.device), network.source
        self._base = network.base
        self._behaviour, self._questions = probe.behaviour, probe.questions
        self._sketch = CountSketch(self._count, log.digest)
        released = probe.released.numpy()
        scales = [(span, norm**-2) for span, _ in matrices_of(log.layout) if (norm := length(released[span]))]
        self._scales = [list(_within(piece, scales)) for piece in self._sketch.spans]
        self._models: dict[int, tuple[Vector, Callable[[], torch.Tensor]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).copy().items() if name not in ("_log", "_network")}
        return kept | {"_models": {}}

    def head(self, gradient: Vector) -> Rows:
        """Return the scan's first row."""
        rows = np.zeros(1, self._row_type)
        with np.errstate(over="ignore", invalid="ignore"):
            self._describe(rows[0], self._pieces(gradient), None)
        rows["progress"] = PROJECTED
        return rows

    def rows_of(self, part: Part, begun: Rows | None, directions: Vector | None) -> Rows:
        """Return a part's rows.

        Args:
            part: What to read.
            begun: Its rows from the survey, if it was in that.
            directions: For each question, the vector whose product with a change is its influence, once known.
        """
        torch.set_num_threads(1)
        with torch.no_grad(), np.errstate(over="ignore", invalid="ignore"):  # What is not finite is reported later.
            if begun is None or directions is None:
                return self._scan(part, directions)
            rows = begun.copy()
            if part.has_step:
                step = self._step(self._log.model(part.stretch.before), self._log.model(part.stretch.after))
                self._describe(rows[0], step, directions, is_begun=True)
            for row, update in self._updates(part, rows):
                self._describe(row, self._pieces(update), directions, is_begun=True)
            return rows

    def _scan(self, part: Part, directions: Vector | None) -> Rows:
        rows, behaviour, scores = np.zeros(part.rows.stop - part.row, self._row_type), self._behaviour, []
        for outputs in self._outputs(part, rows, directions):
            scores.append(behaviour.scores(outputs))
        start, *moved = self._means(torch.stack(scores))
        rows["push"] = np.roll(moved - start, int(part.has_step), axis=0)  # The step is measured last, and comes first.
        if part.has_step:
            step = rows[0]
            step["score"], step["log_odds"] = moved[-1], self._means(behaviour.log_odds(outputs))
            step["cosine"], step["euclidean"], step["jensen_shannon"] = self._means(behaviour.compare(outputs))
        return rows

    def _means(self, values: torch.Tensor) -> NDArray[np.float64]:
        return by_question(values.double(), self._questions).numpy()

    def _outputs(self, part: Part, rows: Rows, directions: Vector | None) -> Iterator[torch.Tensor]:
        """Yield the outputs of the first model, of that with each update, and after any step. Describe each change."""
        start, (moved, outputs) = self._log.model(part.stretch.before), self._own_model()
        np.copyto(moved, start)
        yield outputs()
        for row, update in self._updates(part, rows):
            self._describe(row, self._applied(update, start, moved), directions)
            yield outputs()
        if part.has_step:
            end = self._log.model(part.stretch.after)  # By now, the next stretch's thread has usually hashed it.
            self._describe(rows[0], self._step(start, end), directions)
            rows[0]["model_norm"] = length(end[: self._count])
            np.copyto(moved, end)
            yield outputs()

    def _own_model(self) -> tuple[Vector, Callable[[], torch.Tensor]]:
        """Return this thread's weights, and the function that gives the outputs for whatever they hold."""
        if (thread := threading.get_ident()) not in self._models:
            weights = torch.zeros(self._log.layout.size)
            placed = weights.to(self._network.device)
            run = self._behaviour.bind(self._network, placed)

            def outputs() -> torch.Tensor:
                placed.copy_(weights)  # On the CPU they are one tensor, and nothing is copied.
                return run().clone()  # A graph may return a view of its weights.

            self._models[thread] = weights.numpy(), outputs
        return self._models[thread]

    def _describe(
        self, row: np.void, pieces: Iterable[Vector], directions: Vector | None, *, is_begun: bool = False
    ) -> None:
        """Measure a change. It comes in pieces that stay in the cache, since memory is slower than the arithmetic."""
        norm, relative, influence = 0.0, 0.0, np.zeros(self._questions)
        sketch = np.zeros(self._sketch.width, np.float32)
        for at, (span, piece) in enumerate(zip(self._sketch.spans, pieces, strict=True)):
            if not is_begun:
                norm = math.hypot(norm, length(piece))
                relative += sum(scale * float(np.dot(piece[cut], piece[cut])) for cut, scale in self._scales[at])
                sketch += self._sketch.of_piece(at, piece)
            if directions is not None:  # Exact, since a sketch's noise would drown it. `@` would keep Python's lock.
                influence += [np.dot(direction[span], piece) for direction in directions]
        if not is_begun:
            row["norm"], row["relative_norm"] = norm, math.sqrt(relative)
            row["sketch"] = sketch.astype(np.float64) / (norm or 1.0)
        row["influence"], row["progress"] = influence, MEASURED if directions is None else PROJECTED

    def _updates(self, part: Part, rows: Rows) -> Iterator[tuple[np.void, Vector]]:
        log = self._log
        return ((rows[sent.row - part.row], log.update(sent.round, sent.position)) for sent in part.updates(log))

    def _pieces(self, change: Vector) -> Iterator[Vector]:
        return (change[span] for span in self._sketch.spans)

    def _step(self, start: Vector, end: Vector) -> Iterator[Vector]:
        return (end[span] - start[span] for span in self._sketch.spans)

    def _applied(self, update: Vector, start: Vector, moved: Vector) -> Iterator[Vector]:
        """Yield an update's pieces, and write its sum with the model."""
        buffers = slice(self._count, None)
        np.add(start[buffers], update[buffers], out=moved[buffers])
        for span in self._sketch.spans:
            np.add(start[span], update[span], out=moved[span])
            yield update[span]

    # The constructor sets both of these, so they run only in a copy.

    @cached_property
    def _log(self) -> RoundLog:
        threadpool_limits(1, "blas")
        log = RoundLog(self._path)
        weakref.finalize(self, log.close)
        if log.digest != self._digest:
            raise InvalidInputError(f"a worker finds another log at {self._path}")
        return log

    @cached_property
    def _network(self) -> Network:
        network = Network(self._log, self._factory, self._device, self._base)
        network.source = self._source
        return network


def _within(piece: slice, scales: Iterable[tuple[slice, float]]) -> Iterator[tuple[slice, float]]:
    """Yield the part of each span that lies in a piece, counted from the piece's start."""
    for span, scale in scales:
        if span.start < piece.stop and piece.start < span.stop:
            yield slice(max(0, span.start - piece.start), span.stop - piece.start), scale
