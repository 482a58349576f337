"""What one pass over the log gathers: a row for each update and for each stored global model."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flaudit.aggregation import Vector
from flaudit.roundlog import RoundLog
from flaudit.roundlog.replay import Image, Replayed, check_replay
from flaudit.roundlog.rounds import Sender
from flaudit.scan.sketch import BUCKETS, layers_of

Rows = NDArray[Any]
_PART_ROWS = 64
_SURVEY_ROWS = 700
SURVEYED, PROJECTED, COMPARED = 0, 1, 2
"""How far a question's row has come. Only the first row gets the third, once all is done."""


def size_type(log: RoundLog) -> np.dtype[Any]:
    """Return the type of a row that needs no question. It describes an update, or a step between stored models.

    It has the change's `norm`; its `relative_norm`, for which each layer is divided by the released model's;
    and its `sketch`, divided by its norm. A step's row also has the `model_norm` of the model that it leads to.
    The `mark` of that model or of the update is 0 if it is too small to need one.
    """
    numbers = [(name, "<f8") for name in ("norm", "relative_norm", "model_norm")]
    sketch = "sketch", "<f4", (min(log.layout.parameter_count, BUCKETS),)
    return np.dtype([*numbers, ("mark", "<u8"), sketch, ("checksum", "<u4")])


def answer_type(log: RoundLog) -> np.dtype[Any]:
    """Return the type of a question's row for the same change.

    The first five fields describe the model that a step leads to. An update's `score` is that of its sender's own
    model, if that was run. A surveyed change has its first-order `effect` on the log-odds. The `influence` of each
    layer, the `resemblance` and the first row's `chance` are for the method to define.
    The first row identifies the architecture by its gradient.
    """
    names = ("score", "log_odds", "cosine", "euclidean", "jensen_shannon", "effect", "resemblance", "chance")
    influence = "influence", "<f4", (len(layers_of(log.layout)),)
    return np.dtype([*((name, "<f8") for name in names), influence, ("progress", "<u4"), ("checksum", "<u4")])


class Stretch(NamedTuple):
    """The rounds from one stored model to the next.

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
        return (
            sum(log.rounds.outlines[number].has_all_updates for number in self.recorded(log))
            == self.after - self.before
        )

    def recorded(self, log: RoundLog) -> Iterator[int]:
        """Yield those of its rounds that have a record."""
        return (number for number in range(self.before + 1, self.after + 1) if number in log.rounds)

    def updates(self, log: RoundLog, start: int = 0) -> Iterator["Update"]:
        """Yield its stored updates, from that row on."""
        rows = range(max(start, self.row + 1), self.rows.stop)
        sent = log.rounds.updates_from(log.rounds.stored_until(self.before) + rows.start - self.row - 1)
        return (Update(row, *entry) for row, entry in zip(rows, sent, strict=False))


class Part(NamedTuple):
    """Neighbouring rows of a stretch: one task for a worker. The first part has the step."""

    stretch: Stretch
    row: int

    @property
    def rows(self) -> slice:
        """All of its rows."""
        return slice(self.row, min(self.row + _PART_ROWS, self.stretch.rows.stop))

    @property
    def has_step(self) -> bool:
        """Whether its first row is that of the step."""
        return self.row == self.stretch.row

    def updates(self, log: RoundLog) -> Iterator["Update"]:
        """Yield its stored updates."""
        return islice(self.stretch.updates(log, self.row), self.rows.stop - self.row - self.has_step)


class Update(NamedTuple):
    """A stored update: its row in the scan, its round, its position in that round's list, and its sender."""

    row: int
    round: int
    position: int
    sender: Sender


def stretches_of(log: RoundLog, released: int) -> list[Stretch]:
    """Cut the log, up to the released model, at its stored models."""
    first = min(log.rounds)
    stretches, stored_until = [Stretch(first, first, 1, 0)], log.rounds.stored_until
    for before, after in pairwise(number for number in log.checkpoints if number <= released):
        stretches.append(Stretch(before, after, stretches[-1].rows.stop, stored_until(after) - stored_until(before)))
    return stretches


def parts_of(stretches: Iterable[Stretch]) -> Iterator[Part]:
    """Cut stretches into tasks that take little memory, and that many workers can share."""
    return (Part(stretch, row) for stretch in stretches for row in range(stretch.row, stretch.rows.stop, _PART_ROWS))


def survey_of(stretches: Sequence[Stretch]) -> list[Stretch]:
    """Return the first stretch and evenly spaced ones up to the last, with about `_SURVEY_ROWS` rows at most."""
    stride = math.ceil(stretches[-1].rows.stop / _SURVEY_ROWS)
    return [stretches[0], *stretches[:0:-stride][::-1]]


@dataclass(frozen=True)
class Scan:
    """A finished pass, with `rows` of sizes and one question's `answers`. Only those in use take memory."""

    log: RoundLog
    stretches: list[Stretch]
    rows: Rows
    answers: Rows

    @property
    def released(self) -> int:
        """The round of the model under inquiry."""
        return self.stretches[-1].after

    @cached_property
    def is_measurable(self) -> NDArray[np.bool_]:
        """For each row, whether its change is finite and, for a step, the outputs before and after it."""
        measurable: NDArray[np.bool_] = np.isfinite(self.answers["influence"]).all(axis=1) & (self.rows["norm"] < 1e30)
        is_finite = np.isfinite(self.timeline("score"))
        measurable[[stretch.row for stretch in self.stretches]] &= is_finite & [True, *is_finite[:-1]]
        return measurable

    @cached_property
    def pushes(self) -> NDArray[np.float64]:
        """For each row, how its change moves the score when it is applied in full; NaN if that was not measured."""
        scores = self.timeline("score")
        counts = [2, *(1 + stretch.size for stretch in self.stretches[1:])]
        with np.errstate(invalid="ignore"):
            pushes: NDArray[np.float64] = self.answers["score"] - np.repeat([scores[0], *scores[:-1]], counts)
        return pushes

    def updates(self) -> Iterator[Update]:
        """Yield each update, in order."""
        return (update for stretch in self.stretches for update in stretch.updates(self.log))

    def around(self, number: int) -> Stretch:
        """Return the stretch that holds a round."""
        return self.stretches[bisect_left(self.stretches, number, key=attrgetter("after"))]

    def rows_in(self, number: int) -> dict[int, int]:
        """Return the rows of a round's stored updates, by their positions."""
        stretch, rounds = self.around(number), self.log.rounds
        first = stretch.row + 1 + rounds.stored_until(number - 1) - rounds.stored_until(stretch.before)
        return {position: row for row, (position, _) in enumerate(rounds[number].updates, first)}

    def update(self, row: int) -> Update:
        """Return the update that a row describes."""
        return next(self._holding(row).updates(self.log, int(row)))

    def change(self, row: int) -> Vector:
        """Read the parameters of a row's update or step from the log."""
        log, size = self.log, self.log.layout.parameter_count
        stretch = self._holding(row)
        if row == stretch.row:
            return log.model(stretch.after)[:size] - log.model(stretch.before)[:size]
        update = self.update(row)
        return log.update(update.round, update.position)[:size]

    def timeline(self, field: str) -> NDArray[np.float64]:
        """Return one field of each stored model, in order."""
        values: NDArray[np.float64] = self.answers[field][[stretch.row for stretch in self.stretches]]
        return values

    def sketch(self, row: int) -> Vector:
        """Return a row's sketch at its true length."""
        with np.errstate(over="ignore", invalid="ignore"):
            sketch: Vector = (self.rows["sketch"][row] * self.rows["norm"][row]).astype(np.float32)
        return sketch

    def replay(self) -> Replayed:
        """Refuse a log whose updates do not give its models. Where sketches can show that, it is not read again."""
        rows_in = lru_cache(1)(self.rows_in)
        sketches = Image(
            update=lambda number, position: self.sketch(rows_in(number)[position]),
            step=lambda number: self.sketch(self.around(number).row),
            model_length=lambda number: float(self.rows["model_norm"][self.around(number).row]),
        )
        return check_replay(self.log, self.released, sketches)

    def _holding(self, row: int) -> Stretch:
        return self.stretches[bisect_right(self.stretches, row, key=attrgetter("row")) - 1]
