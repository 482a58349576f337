"""Turning some parts of the log into their rows, in whichever process that is asked for."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from flaudit.aggregation import Vector, length
from flaudit.behaviour.probe import Probe
from flaudit.model.network import Network
from flaudit.roundlog import RoundLog
from flaudit.scan.rows import PROJECTED, SURVEYED, Part, Rows, answer_type, size_type
from flaudit.scan.sketch import CountSketch, layers_of
from flaudit.scan.tasks import reopened

_HELD_VALUES, _TILE_VALUES = 2**26, 2**20  # Of the changes that are measured together, and of one piece of each.
_WORTH_MARKS = 2**15  # Parameters. Fewer are hashed in less time than it takes to find them.
_Runs = list[Callable[[], torch.Tensor]]
_Change = tuple[Vector, Vector | None]
"""An update, or a model and the one before it."""


class Task(NamedTuple):
    """Neighbouring parts of the log, and what is known of them.

    Attributes:
        parts: What to read.
        needs_sizes: Whether the rows that need no question are still to be made.
        begun: Each question's rows from an earlier pass, whose model outputs are kept.
    """

    parts: Sequence[Part]
    needs_sizes: bool
    begun: list[Rows] | None

    @property
    def rows(self) -> slice:
        """All of its rows."""
        return slice(self.parts[0].row, self.parts[-1].rows.stop)


class Measured(NamedTuple):
    """A task's rows: those that need no question, if they were asked for, and each question's."""

    sizes: Rows | None
    answers: Rows


class Scanner:
    """Measures changes of the weights for some questions. A pickled copy opens the log for itself.

    A number depends neither on the other questions nor on the other changes that are measured with it.
    """

    def __init__(self, log: RoundLog, released: Vector, probes: Sequence[Probe], *, with_pushes: bool) -> None:
        network = probes[0].network
        self._log, self._network, self._with_pushes = log, network, with_pushes
        self._path, self._digest, self._count = log.path.absolute(), log.digest, log.layout.parameter_count
        self._factory, self._device, self._source = network.factory, str(network.device), network.source
        base = network.base  # A worker has another working directory.
        self._base = str(Path(base).absolute()) if base and Path(base).is_dir() else base
        self._behaviours, self._types = [probe.behaviour for probe in probes], (size_type(log), answer_type(log))
        self._sketch, layers = CountSketch(self._count, log.digest), layers_of(log.layout)
        norms = [math.hypot(*(length(released[span]) for span in spans)) for spans in layers]
        # Biases of different layers have different units, so they count in a length only if there is nothing else.
        self._scales = np.array([norm**-2 if norm else 0.0 for norm in [*norms[:-1], norms[-1] * (len(norms) == 1)]])
        self._together = max(1, min(_HELD_VALUES // self._count, _TILE_VALUES // self._sketch.spans[0].stop))
        self._cuts = [list(_within(piece, layers)) for piece in self._sketch.spans]
        self._models: dict[int, tuple[Vector, Callable[[], object], _Runs]] = {}

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).copy().items() if name not in ("_log", "_network")}
        return kept | {"_models": {}}

    def rows_of(self, task: Task, directions: Vector, *, is_survey: bool) -> Measured:
        """Return a task's rows.

        Args:
            task: What to read.
            directions: A row for each question, whose product with a change is its influence.
            is_survey: Whether those are plain gradients, whose product is the change's first-order effect.
        """
        torch.set_num_threads(1)
        log, first, count = self._log, task.rows.start, task.rows.stop - task.rows.start
        sizes = np.zeros(count, self._types[0]) if task.needs_sizes else None
        answers = np.stack(task.begun) if task.begun else np.zeros((len(directions), count), self._types[1])

        def add_mark(row: int, number: int, position: int | None = None) -> None:
            if sizes is not None and self._count >= _WORTH_MARKS:
                sizes["mark"][row - first] = log.mark(number, position)

        def read() -> Iterator[_Change]:
            model = lru_cache(2)(log.model)
            for part in task.parts:
                start, end = model(part.stretch.before), model(part.stretch.after)
                if not task.begun:
                    self._add_outputs(answers[:, part.row - first : part.rows.stop - first], part, start, end)
                if part.has_step:
                    if sizes is not None:
                        sizes["model_norm"][part.row - first] = length(end[: self._count])
                    add_mark(part.row, part.stretch.after)
                    yield end, start
                for sent in part.updates(log):
                    add_mark(sent.row, sent.round, sent.position)
                    yield log.update(sent.round, sent.position), None

        with torch.no_grad(), np.errstate(over="ignore", invalid="ignore"):  # What is not finite is reported later.
            changes = read()
            for at in range(0, count, self._together):
                rows = slice(at, at + self._together)
                own = None if sizes is None else sizes[rows]
                answers["influence"][:, rows] = self._measure(list(islice(changes, self._together)), directions, own)
            if is_survey:
                answers["effect"] = answers["influence"].sum(axis=2, dtype=np.float64)
        answers["progress"] = SURVEYED if is_survey else PROJECTED
        return Measured(sizes, answers)

    def _measure(self, changes: Sequence[_Change], directions: Vector, sizes: Rows | None) -> Vector:
        """Return each product, layer by layer, and fill in the sizes. Memory is slow, so each piece is fetched once."""
        products = np.zeros((len(directions), len(changes), len(self._scales)))
        squares, room = np.zeros(products.shape[1:]), np.empty((len(changes), self._sketch.spans[0].stop), np.float32)
        for at, (span, cuts) in enumerate(zip(self._sketch.spans, self._cuts, strict=True)):
            tile = room[:, : span.stop - span.start]
            for piece, (values, earlier) in zip(tile, changes, strict=True):
                piece[:] = values[span]
                if earlier is not None:
                    piece -= earlier[span]
            for layer, cut in cuts:
                # With a third axis, each pair gets its own sum. A matrix product would round by the tile's shape.
                products[..., layer] += np.inner(directions[None, :, span][..., cut], tile[:, cut])[0]
                if sizes is not None:
                    squares[:, layer] += _squared_lengths(tile[:, cut])
            if sizes is not None:
                sizes["sketch"] += self._sketch.of_piece(at, tile)
        if sizes is not None:
            sizes["norm"], sizes["relative_norm"] = np.sqrt([squares.sum(axis=1), np.vecdot(squares, self._scales)])
            sizes["sketch"] /= np.where(sizes["norm"], sizes["norm"], 1)[:, None]
        return products.astype(np.float32)

    def _add_outputs(self, answers: Rows, part: Part, start: Vector, end: Vector) -> None:
        """Write into each question's rows what the step's model gives, and perhaps each client's."""
        log, (weights, place, runs) = self._log, self._own_model()
        answers["score"] = np.nan
        if part.has_step:
            np.copyto(weights, end)
            place()
            for row, behaviour, run in zip(answers[:, 0], self._behaviours, runs, strict=True):
                outputs = run()
                numbers = torch.vstack(
                    [behaviour.scores(outputs), behaviour.log_odds(outputs), behaviour.compare(outputs)]
                )
                for at, mean in enumerate(numbers.double().mean(dim=1).tolist()):
                    row[at] = mean
        for sent in part.updates(log) if self._with_pushes else ():
            np.add(start, log.update(sent.round, sent.position), out=weights)
            place()
            scores = (behaviour.scores(run()) for behaviour, run in zip(self._behaviours, runs, strict=True))
            answers["score"][:, sent.row - part.row] = [values.double().mean().item() for values in scores]

    def _own_model(self) -> tuple[Vector, Callable[[], object], _Runs]:
        """Return this thread's weights, a function that sends them to the device, and each question's model."""
        if (thread := threading.get_ident()) not in self._models:
            weights = torch.zeros(self._log.layout.size)
            placed = weights.to(self._network.device)  # On the CPU they are one tensor, and nothing is copied.
            runs = [behaviour.bind(self._network, placed) for behaviour in self._behaviours]
            self._models[thread] = weights.numpy(), lambda: placed.copy_(weights), runs
        return self._models[thread]

    # The constructor sets both of these, so they run only in a copy.

    @cached_property
    def _log(self) -> RoundLog:
        return reopened(self._path, self, lambda log: log.digest == self._digest)

    @cached_property
    def _network(self) -> Network:
        network = Network(self._log, self._factory, self._device, self._base)
        network.source = self._source
        return network


def _within(piece: slice, layers: Sequence[Sequence[slice]]) -> Iterator[tuple[int, slice]]:
    """Yield the number of each layer that reaches into a piece, and where it lies in that piece."""
    for layer, spans in enumerate(layers):
        for span in (span for span in spans if span.start < piece.stop and piece.start < span.stop):
            yield layer, slice(max(0, span.start - piece.start), span.stop - piece.start)


def _squared_lengths(rows: Vector) -> NDArray[np.float64]:
    squares: NDArray[np.float64] = np.vecdot(rows, rows).astype(np.float64)
    for at in np.flatnonzero(~(squares > 1e-24) | np.isinf(squares)):  # Beyond what float32 can hold.
        squares[at] = length(rows[at]) ** 2
    return squares
