"""Turning one part of the log into its rows, in whichever process that is asked for."""

import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from flaudit.aggregation import Vector, length
from flaudit.behaviour.probe import Probe
from flaudit.errors import InvalidInputError
from flaudit.model.network import Network
from flaudit.roundlog import RoundLog
from flaudit.scan.rows import PROJECTED, SURVEYED, Part, Rows, answer_type, size_type
from flaudit.scan.sketch import CountSketch, layers_of

_HELD_VALUES = 2**26  # Of the changes that are measured together.
_Runs = list[Callable[[], torch.Tensor]]


class Measured(NamedTuple):
    """A part's rows: those that need no question, if they were asked for, and each question's."""

    sizes: Rows | None
    answers: list[Rows]


class Scanner:
    """Measures changes of the weights for some questions. A pickled copy opens the log for itself.

    A question's numbers do not depend on which others are asked with it.
    """

    def __init__(self, log: RoundLog, probes: Sequence[Probe], *, with_pushes: bool) -> None:
        network, released = probes[0].network, probes[0].released.numpy()
        self._log, self._network, self._with_pushes = log, network, with_pushes
        self._path, self._digest, self._count = log.path.absolute(), log.digest, log.layout.parameter_count
        self._factory, self._device, self._source = network.factory, str(network.device), network.source
        self._base = network.base
        self._behaviours, self._types = [probe.behaviour for probe in probes], (size_type(log), answer_type(log))
        self._sketch, layers = CountSketch(self._count, log.digest), layers_of(log.layout)
        norms = [math.hypot(*(length(released[span]) for span in spans)) for spans in layers]
        # Biases of different layers have different units, so they count in a length only if there is nothing else.
        self._scales = [norm**-2 if norm else 0.0 for norm in [*norms[:-1], norms[-1] * (len(norms) == 1)]]
        self._cuts = [list(_within(piece, layers)) for piece in self._sketch.spans]
        self._models: dict[int, tuple[Vector, Callable[[], object], _Runs]] = {}

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).copy().items() if name not in ("_log", "_network")}
        return kept | {"_models": {}}

    def rows_of(
        self, part: Part, needs_sizes: bool, begun: list[Rows] | None, directions: Sequence[Vector], *, is_survey: bool
    ) -> Measured:
        """Return a part's rows.

        Args:
            part: What to read.
            needs_sizes: Whether the rows that need no question are still to be made.
            begun: Each question's rows from an earlier pass, whose model outputs are kept.
            directions: For each question, the vector whose product with a change is its influence.
            is_survey: Whether those are plain gradients, whose product is the change's first-order effect.
        """
        torch.set_num_threads(1)
        count = part.rows.stop - part.row
        sizes = np.zeros(count, self._types[0]) if needs_sizes else None
        with torch.no_grad(), np.errstate(over="ignore", invalid="ignore"):  # What is not finite is reported later.
            answers = np.stack(begun) if begun else self._outputs(part, count)
            changes, together = self._changes(part), max(1, min(len(directions), _HELD_VALUES // self._count))
            for at in range(0, count, together):
                rows, held = slice(at, at + together), list(islice(changes, together))
                answers["influence"][:, rows] = self._measure(held, directions, None if sizes is None else sizes[rows])
            if is_survey:
                answers["effect"] = answers["influence"].sum(axis=2, dtype=np.float64)
            if sizes is not None and part.has_step:
                sizes[0]["model_norm"] = length(self._log.model(part.stretch.after)[: self._count])
        answers["progress"] = SURVEYED if is_survey else PROJECTED
        return Measured(sizes, list(answers))

    def _changes(self, part: Part) -> Iterator[Vector]:
        log, stretch = self._log, part.stretch
        if part.has_step:
            yield log.model(stretch.after) - log.model(stretch.before)
        yield from (log.update(sent.round, sent.position) for sent in part.updates(log))

    def _measure(self, changes: Sequence[Vector], directions: Sequence[Vector], sizes: Rows | None) -> Vector:
        """Return each product, layer by layer, and fill in the sizes. Pieces stay in the cache, as memory is slow."""
        products = np.zeros((len(directions), len(changes), len(self._scales)))
        for at, (span, cuts) in enumerate(zip(self._sketch.spans, self._cuts, strict=True)):
            scaled = [(self._scales[layer], cut) for layer, cut in cuts if self._scales[layer]]
            for row, change in () if sizes is None else zip(sizes, changes, strict=True):
                row["norm"] = math.hypot(row["norm"], length(change[span]))
                row["relative_norm"] += sum(scale * length(change[cut]) ** 2 for scale, cut in scaled)
                row["sketch"] += self._sketch.of_piece(at, change[span])
            for layer, cut in cuts:  # Exact, since a sketch's noise would drown it. `@` would keep Python's lock.
                pieces = [change[cut] for change in changes]
                products[..., layer] += [
                    [np.dot(direction[cut], piece) for piece in pieces] for direction in directions
                ]
        if sizes is not None:
            sizes["relative_norm"] **= 0.5
            sizes["sketch"] /= np.where(sizes["norm"], sizes["norm"], 1)[:, None]
        return products.astype(np.float32)

    def _outputs(self, part: Part, count: int) -> Rows:
        """Return new rows for each question, with what the step's model gives, and perhaps each client's."""
        log, (weights, place, runs) = self._log, self._own_model()
        answers = np.zeros((len(runs), count), self._types[1])
        answers["score"] = np.nan
        if part.has_step:
            np.copyto(weights, log.model(part.stretch.after))
            place()
            for row, behaviour, run in zip(answers[:, 0], self._behaviours, runs, strict=True):
                outputs = run()
                numbers = [behaviour.scores(outputs), behaviour.log_odds(outputs), *behaviour.compare(outputs)]
                for name, values in zip(self._types[1].names or (), numbers, strict=False):
                    row[name] = values.double().mean().item()
        if not self._with_pushes:
            return answers
        start = log.model(part.stretch.before)
        for sent in part.updates(log):
            np.add(start, log.update(sent.round, sent.position), out=weights)
            place()
            scores = (behaviour.scores(run()) for behaviour, run in zip(self._behaviours, runs, strict=True))
            answers["score"][:, sent.row - part.row] = [values.double().mean().item() for values in scores]
        return answers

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


def _within(piece: slice, layers: Sequence[Sequence[slice]]) -> Iterator[tuple[int, slice]]:
    """Yield the number of each layer that reaches into a piece, and that part of it."""
    for layer, spans in enumerate(layers):
        for span in (span for span in spans if span.start < piece.stop and piece.start < span.stop):
            yield layer, slice(max(span.start, piece.start), min(span.stop, piece.stop))
