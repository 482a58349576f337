"""Turning one part of the log into its rows, in whichever process that is asked for."""

import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from flaudit.aggregation import Vector
from flaudit.errors import InvalidInputError
from flaudit.forensics.excerpts import kept_places
from flaudit.forensics.foil import lead
from flaudit.forensics.probe import Probe, margins_of
from flaudit.forensics.scan import Part, Rows
from flaudit.forensics.similarity import compare_outputs
from flaudit.forensics.sketch import CountSketch
from flaudit.model.network import Network
from flaudit.roundlog import RoundLog
from flaudit.roundlog.replay import length


class Scanner:
    """Measures changes of the weights on the samples. A pickled copy opens the log for itself."""

    def __init__(self, log: RoundLog, probe: Probe, row_type: np.dtype[np.void]) -> None:
        network = probe.network
        self._log, self._network, self._row_type = log, network, row_type
        self._path, self._digest, self._count = log.path.absolute(), log.digest, log.layout.parameter_count
        self._factory, self._device, self._source = network.factory, str(network.device), network.source
        self._inputs, self._labels, self._released = probe.with_foils, probe.labels, probe.logits
        self._sketch, self._kept = CountSketch(self._count, log.digest), kept_places(log)
        self._models: dict[int, tuple[Vector, Callable[[], torch.Tensor]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).copy().items() if name not in ("_log", "_network")}
        return kept | {"_models": {}}

    def head(self, gradient: Vector) -> Rows:
        """Return the scan's first row."""
        rows = np.zeros(1, self._row_type)
        self._describe(rows[0], self._pieces(gradient), None)
        rows["is_weighed"] = True
        return rows

    def rows_of(self, part: Part, begun: Rows | None, directions: Vector | None) -> Rows:
        """Return a part's rows, which are weighed if there are directions.

        Args:
            part: What to read.
            begun: Its rows from the survey, if it was in that.
            directions: The new parts of the two gradients.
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
        rows = np.zeros(part.rows.stop - part.row, self._row_type)
        outputs = list(self._outputs(part, rows, directions))
        margins, contrasts = margins_of(torch.stack(outputs), self._labels)
        # The step is measured last, and its row comes first.
        rows["push"], rows["trigger_push"] = (
            np.roll(one[1:] - one[0], int(part.has_step)) for one in (margins, contrasts)
        )
        if part.has_step:
            step, own = rows[0], outputs[-1][: len(self._labels)].double()
            step["margin"], step["lead"] = margins[-1], float(lead(own, self._labels).mean())
            step["cosine"], step["euclidean"], step["jensen_shannon"] = compare_outputs(self._released, own)
        return rows

    def _outputs(self, part: Part, rows: Rows, directions: Vector | None) -> Iterator[torch.Tensor]:
        """Yield the logits of the first model, of that with each update, and after any step. Describe each change."""
        start, (moved, logits) = self._log.model(part.stretch.before), self._own_model()
        np.copyto(moved, start)
        yield logits()
        for row, update in self._updates(part, rows):
            self._describe(row, self._applied(update, start, moved), directions)
            row["excerpt"] = update[self._kept]
            yield logits()
        if part.has_step:
            end = self._log.model(part.stretch.after)  # By now, the next stretch's thread has usually hashed it.
            self._describe(rows[0], self._step(start, end), directions)
            rows[0]["excerpt"], rows[0]["model_norm"] = end[self._kept], length(end[: self._count])
            np.copyto(moved, end)
            yield logits()

    def _own_model(self) -> tuple[Vector, Callable[[], torch.Tensor]]:
        """Return this thread's weights, and the function that gives their logits."""
        if (thread := threading.get_ident()) not in self._models:
            weights = np.empty(self._log.layout.size, np.float32)
            self._models[thread] = weights, self._network.following(torch.from_numpy(weights), self._inputs)
        return self._models[thread]

    def _describe(
        self, row: np.void, pieces: Iterable[Vector], directions: Vector | None, *, is_begun: bool = False
    ) -> None:
        """Measure a change. It comes in pieces that stay in the cache, since memory is slower than the arithmetic."""
        norm, sketch, effects = 0.0, np.zeros(self._sketch.width, np.float32), np.zeros(2)
        for at, (span, piece) in enumerate(zip(self._sketch.spans, pieces, strict=True)):
            if not is_begun:
                norm = math.hypot(norm, length(piece))
                sketch += self._sketch.of_piece(at, piece)
            if directions is not None:  # Exact, since a sketch's noise would drown it. `@` would keep Python's lock.
                effects += [np.dot(direction[span], piece) for direction in directions]
        if not is_begun:
            row["norm"], row["sketch"] = norm, sketch.astype(np.float64) / (norm or 1.0)
        (row["effect"], row["trigger_effect"]), row["is_weighed"] = effects, directions is not None

    def _updates(self, part: Part, rows: Rows) -> Iterator[tuple[np.void, Vector]]:
        log = self._log
        return ((rows[one.row - part.row], log.update(one.round, one.position)) for one in part.updates(log))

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
        network = Network(self._log, self._factory, self._device)
        network.source = self._source
        return network
