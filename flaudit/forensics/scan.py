"""What one pass over the log gathers: a row for each update and for each stored global model."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flaudit.aggregation import Vector
from flaudit.forensics.sketch import BUCKETS
from flaudit.roundlog import RoundLog
from flaudit.roundlog.replay import excerpt
from flaudit.roundlog.schema import Participant, Round

Rows = NDArray[Any]
EXCERPT = 2**12
_SURVEY_ROWS = 700
_OF_CHANGES = ("norm", "push", "trigger_push", "effect", "trigger_effect")
_OF_MODELS = ("margin", "lead", "model_norm", "cosine", "euclidean", "jensen_shannon")


def row_type(log: RoundLog) -> np.dtype[Any]:
    """Return the type of a row.

    Each row describes a change of the weights: an update, or the step from one stored model to
    the next. `sketch` is the change's sketch divided by its `norm`, `push` is how it moves the
    samples' margin, and `trigger_push` is that minus the same on the foils. Once the row `is_weighed`,
    `effect` and `trigger_effect` say the same of the released model, along new directions only. The
    other fields are for steps alone, and describe the model that the step leads to. The first row
    describes the released model's gradient, which identifies the architecture.

    Sketches can replay only a linear server rule. Under another, a row has an `excerpt` of its update or its model.
    """
    server, size = log.run.aggregation, log.layout.parameter_count
    kept = len(excerpt(np.broadcast_to(0, size), EXCERPT)) if server.can_replay and not server.is_linear else 0
    vectors = [("sketch", "<f4", (min(size, BUCKETS),)), ("excerpt", "<f4", (kept,))]
    numbers = [(name, "<f8") for name in (*_OF_CHANGES, *_OF_MODELS)]
    return np.dtype([*numbers, *vectors, ("is_weighed", "<u4"), ("checksum", "<u4")])


class Stretch(NamedTuple):
    """The rounds from one stored model to the next, which can be scanned without any other.

    Attributes:
        before: The round of the model that it starts from; for the first model, its own.
        after: The round of the model that it ends with.
        row: The row of the step. The updates' rows follow it.
        size: The number of stored updates.
    """

    before: int
    after: int
    row: int
    size: int

    @property
    def rows(self) -> slice:
        """All of its rows."""
        return slice(self.row, self.row + 1 + self.size)

    @property
    def is_interval(self) -> bool:
        """Whether it spans more than one round."""
        return self.after > self.before + 1

    def has_all_updates(self, log: RoundLog) -> bool:
        """Return whether each of its rounds is recorded, with every update that was aggregated."""
        return sum(record.has_all_updates for record in self.records(log)) == self.after - self.before

    def records(self, log: RoundLog) -> Iterator[Round]:
        """Yield those of its rounds that are recorded."""
        return (log.rounds[number] for number in range(self.before + 1, self.after + 1) if number in log.rounds)

    def updates(self, log: RoundLog) -> Iterator["Update"]:
        """Yield its stored updates."""
        sent = ((record.round, position, sender) for record in self.records(log) for position, sender in record.updates)
        return (Update(row, *one) for row, one in enumerate(sent, self.row + 1))


class Update(NamedTuple):
    """A stored update: its row in the scan, its round, its position in that round's list, and its entry there."""

    row: int
    round: int
    position: int
    sender: Participant


def stretches_of(log: RoundLog, released: int) -> list[Stretch]:
    """Cut the log, up to the released model, at its stored models."""
    first = min(log.rounds)
    stretches, size = [Stretch(first, first, 1, 0)], 0
    for number, record in log.rounds.items():
        if first < number <= released:
            size += len(record.updates)
            if record.model is not None:
                stretches.append(Stretch(stretches[-1].after, number, stretches[-1].rows.stop, size))
                size = 0
    return stretches


def survey_of(stretches: Sequence[Stretch]) -> list[Stretch]:
    """Return the first stretch and evenly spaced ones up to the last, with about `_SURVEY_ROWS` rows at most."""
    stride = math.ceil(stretches[-1].rows.stop / _SURVEY_ROWS)
    return [stretches[0], *stretches[:0:-stride][::-1]]


@dataclass(frozen=True)
class Scan:
    """A finished pass. The rows are mapped from a file, so that only those in use take memory."""

    log: RoundLog
    stretches: list[Stretch]
    rows: Rows

    @property
    def released(self) -> int:
        """The round of the model under inquiry."""
        return self.stretches[-1].after

    def updates(self) -> Iterator[Update]:
        """Yield each update, in order."""
        return (update for stretch in self.stretches for update in stretch.updates(self.log))

    def change(self, row: int) -> Vector:
        """Read the parameters of a row's update or step from the log."""
        log, size = self.log, self.log.layout.parameter_count
        stretch = self.stretches[bisect_right(self.stretches, row, key=attrgetter("row")) - 1]
        if row == stretch.row:
            return log.model(stretch.after)[:size] - log.model(stretch.before)[:size]
        update = next(islice(stretch.updates(log), row - stretch.row - 1, None))
        return log.update(update.round, update.position)[:size]

    def timeline(self, field: str) -> NDArray[np.float64]:
        """Return one field of each stored model, in order."""
        values: NDArray[np.float64] = self.rows[field][[stretch.row for stretch in self.stretches]]
        return values

    def sketch(self, row: int) -> Vector:
        """Return a row's sketch at its true length."""
        with np.errstate(over="ignore", invalid="ignore"):
            sketch: Vector = (self.rows["sketch"][row] * self.rows["norm"][row]).astype(np.float32)
        return sketch
