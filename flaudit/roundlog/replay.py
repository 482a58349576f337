"""Replaying each round's aggregation, which must give the next global model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from flaudit.aggregation import Aggregation, ServerOptimizer, Vector, combine, length, weighted_sum
from flaudit.errors import RuleError
from flaudit.roundlog.ahead import HashingAhead
from flaudit.roundlog.arrays import ROUNDING, AnyArray, as_float32
from flaudit.roundlog.direction import Directions, check_payload
from flaudit.roundlog.intake import delta_of
from flaudit.roundlog.layout import Layout
from flaudit.roundlog.reader import RoundLog
from flaudit.roundlog.schema import Round
from flaudit.roundlog.stored import update_of
from flaudit.support.progress import tracked
from flaudit.support.wording import listed

_FLOAT32 = ROUNDING["float32"]
_FLOAT32_SLACK = 16 * _FLOAT32  # Servers sum in other orders, and from full weights.
_SMALLEST = float(np.finfo(np.float32).smallest_subnormal)  # A model of zeros has no tolerance.
_STEP_SLACK = 1e-3  # An optimizer's moments carry rounding errors from round to round.
_CANCELLING = 100  # Times the step; honest updates together are a few times as long as it.
_EXCERPT = 2**14


def excerpt(vector: AnyArray) -> Vector:
    """Return a copy of evenly spaced coordinates, for a quick hint. Only `check_replay` settles anything."""
    return as_float32(vector[:: len(vector) // _EXCERPT | 1]).copy()  # An odd stride meets every column.


@dataclass(frozen=True, slots=True)
class Residual:
    """How far a round's replayed step is from the logged one, over the parameters."""

    round: int
    distance: float
    step: float
    """The length of the logged step."""
    tolerance: float

    @property
    def relative(self) -> float:
        """The distance as a share of the logged step, or of the tolerance if the model barely moved."""
        return self.distance / max(self.step, self.tolerance, _SMALLEST)

    @property
    def passes(self) -> bool:
        """Whether the round's updates explain its step."""
        return self.distance <= self.tolerance

    @property
    def miss(self) -> str:
        """The distance, in plain words."""
        return (
            f"round {self.round}: replaying its updates misses the logged global model by "
            f"{self.relative:.3g} times the round's step"
        )


class ReplayError(RuleError):
    """A round's own updates do not explain its step."""

    def __init__(self, record: Round, residual: Residual) -> None:
        advice = "check the updates' sign, their weights, the round numbers and the server's rule"
        super().__init__("RL-016", f"{residual.miss}; {advice}")
        self.record, self.residual = self.args = record, residual


@dataclass(frozen=True)
class Replayed:
    """How far a log's updates were shown to explain its models. Rounds that store no update need no check.

    Attributes:
        residuals: One for each round that was replayed exactly.
        aligned: The rounds whose updates were only shown to point along the global step.
        unchecked: The rounds with updates of which not even that could be shown.
    """

    residuals: list[Residual]
    aligned: list[int]
    unchecked: list[int]

    @property
    def caution(self) -> str | None:
        """What was left open, in plain words, or None if every stored update was replayed."""
        parts = (
            (self.aligned, "could not be replayed, and were only checked to point along the global model's steps"),
            (self.unchecked, "could be neither replayed nor shown to point along the global model's steps"),
        )
        said = [f"the updates of round {listed([*map(str, rounds)], 1)} {what}" for rounds, what in parts if rounds]
        return "; ".join(said) or None


class Image(NamedTuple):
    """A log's parameters under one linear map that about keeps lengths, such as a count sketch.

    Attributes:
        update: Gives the update at a round and a position in its list.
        step: Gives a round's stored model minus the stored model before it.
        model_length: Gives the length of the parameters of a round's stored model.
        model: Gives those parameters, if the map changes nothing.
    """

    update: Callable[[int, int], AnyArray]
    step: Callable[[int], Vector]
    model_length: Callable[[int], float]
    model: Callable[[int], Vector] | None = None


class Replay:
    """Follows a log from round to round. Under a linear rule, vectors may be any linear image of the parameters."""

    def __init__(self, settings: Aggregation, layout: Layout, first_round: int, size: int) -> None:
        self._settings, self._layout, self._size = settings, layout, size
        self._optimizer = ServerOptimizer(settings, size)
        self._last = first_round
        self._in_step = first_round == 0  # Whether the optimizer's moments are known.

    @np.errstate(over="ignore", invalid="ignore")
    def residual(
        self,
        record: Round,
        update_at: Callable[[int], AnyArray],
        step: Vector | None,
        model_length: float,
        model: Vector | None = None,
    ) -> Residual | None:
        """Replay the next round.

        Args:
            record: The round; pass every round after the first, in order.
            update_at: Returns the update at a position in the round's list.
            step: The logged change of the global model, or None if either end is not stored.
            model_length: The length of the global model, which sets the rounding error.
            model: That model, if it has 16-bit parameters. Each is then allowed its own rounding error,
                since their sum would hide an altered weight.

        Returns:
            None where the log cannot say: noise, an unknown rule, missing arrays, a model
            that is not finite, or enormous updates that cancel out.
        """
        settings, senders, is_complete = self._settings, record.aggregated, record.has_all_updates
        self._in_step &= record.round == self._last + 1 and is_complete
        self._last = record.round
        if not (settings.can_replay and is_complete and (self._in_step or settings.optimizer == "sgd")):
            return None
        weights, positions = [sender.weight or 0.0 for _, sender in senders], [at for at, _ in senders]
        aggregate = combine(settings, map(update_at, positions), weights, self._size)
        replayed = self._optimizer.step(aggregate) if weights else aggregate
        if step is None or not np.isfinite(logged := length(step)):
            return None
        misses, precision = replayed - step, _precision(self._layout, record)
        if model is not None:
            handled = weighted_sum(map(np.abs, map(update_at, positions)), map(abs, weights), self._size)
            typical = length(model) / self._size**0.5  # For weights near zero, which may have been larger.
            roundings = (len(weights) + 3) / 2 * (handled + np.abs(model) + np.abs(step)) + 2 * typical
            allowed = precision * as_float32(roundings * np.maximum(1, self._optimizer.gain()))
            misses, precision = np.maximum(np.abs(misses) - allowed, 0), _FLOAT32
        # A server may add the updates up in the model's own type, and round each time.
        tolerance = (precision * (1 + len(weights) / 4) + _FLOAT32_SLACK) * model_length + _STEP_SLACK * logged
        residual = Residual(record.round, length(misses), logged, tolerance)
        if residual.passes or not self._is_drowned(map(update_at, positions), weights, residual):
            return residual
        self._in_step = False
        return None

    def _is_drowned(self, updates: Iterable[AnyArray], weights: list[float], residual: Residual) -> bool:
        """Return whether enormous updates cancel out, so that the order of the sum decides what is left.

        Two clients could otherwise make any log invalid.
        """
        settings = self._settings
        terms = (abs(weight) * length(as_float32(update)) for update, weight in zip(updates, weights, strict=True))
        reach = sum(terms) * settings.learning_rate
        rounding = _FLOAT32_SLACK * reach / (settings.epsilon if settings.optimizer == "adam" else 1)
        is_cancelled = settings.sums_updates and _CANCELLING * residual.step < reach < np.inf
        return is_cancelled and residual.distance <= residual.tolerance + rounding


def check_replay(log: RoundLog, last: int | None = None, image: Image | None = None) -> Replayed:
    """Replay each round that can be, and check the direction of the updates in the others.

    Args:
        log: The log. A few vectors are held at a time.
        last: The last round to check; by default the log's.
        image: Spares reading the arrays again where it settles the matter. It never refuses a log by itself.

    Raises:
        ReplayError: A round does not replay.
        RuleError: The updates clearly contradict the steps.
    """
    numbers = [number for number in log.rounds if last is None or number <= last]
    if image and (log.run.aggregation.is_linear or not log.run.aggregation.can_replay):
        with suppress(RuleError):
            if not (quick := _replayed(log, numbers, image, numbers[-1])).unchecked:
                return quick
    with HashingAhead(log) as ahead:
        hashed = tracked(islice(ahead.rounds(), len(numbers)), "replaying", len(numbers))
        return _replayed(log, hashed, _every_coordinate(log), numbers[-1])


def _every_coordinate(log: RoundLog) -> Image:
    count = log.layout.parameter_count

    @lru_cache(2)
    def model(number: int) -> Vector:
        return log.model(number)[:count]

    def update(number: int, position: int) -> AnyArray:
        stored = update_of(log.rounds[number], position)  # In its stored type, so that nothing is copied.
        return (log.read(stored) if stored else log.update(number, position))[:count]

    def step(number: int) -> Vector:
        start = model(log.checkpoint_before(number))
        return delta_of(model(number), "weights", start)

    return Image(update, step, lambda number: length(model(number)), model)


def _replayed(log: RoundLog, numbers: Iterable[int], image: Image, last: int) -> Replayed:
    server, (before, *ends) = log.run.aggregation, log.checkpoints[:2]
    if not ends or ends[0] > last:
        return Replayed([], [], [number for number in numbers if log.rounds.outlines[number].stored])
    replay = Replay(server, log.layout, before, len(image.step(ends[0])))
    directions, earlier = Directions(is_noisy=bool(server.noise_std)), None
    residuals, unreplayed = list[Residual](), list[int]()
    for number in islice(numbers, 1, None):
        record = log.rounds[number]
        step = image.step(number) if record.model else None
        is_single, is_half = step is not None and before == number - 1, _precision(log.layout, record) > _FLOAT32
        if is_half and server.can_replay and image.model is None:
            return Replayed([], [], [number])  # Only the coordinates themselves show how they were rounded.
        residual = replay.residual(
            record,
            partial(image.update, number),
            step if is_single else None,
            image.model_length(number) if is_single else 0.0,
            image.model(number) if is_single and is_half and image.model else None,
        )
        if residual and not residual.passes:
            raise ReplayError(record, residual)
        residuals += [residual] if residual else []
        unreplayed += [number] if not residual and record.updates else []
        if step is not None:
            stretch = range(before + 1, number + 1)
            # Rounding to 16 bits can hide a whole step from the replay.
            if (residual is None or is_half) and _has_most_updates(log, stretch):
                directions.add(stretch, _weighted_updates(log, stretch, image), step, earlier)
            before, earlier = number, step
    check_payload(log, [number for number in unreplayed if number <= before])
    aligned = set(directions.aligned_rounds())
    return Replayed(residuals, sorted(aligned.intersection(unreplayed)), sorted(set(unreplayed) - aligned))


def _has_most_updates(log: RoundLog, stretch: range) -> bool:
    if not all(number in log.rounds and log.rounds.outlines[number].sampled is not None for number in stretch):
        return False
    stored = [bool(sender.update) for number in stretch for _, sender in log.rounds[number].aggregated]
    return sum(stored) > len(stored) / 2


def _weighted_updates(log: RoundLog, stretch: range, image: Image) -> Iterator[tuple[float, Vector]]:
    for number in stretch:
        for position, sender in log.rounds[number].aggregated:
            if sender.update:
                yield sender.weight or 0.0, as_float32(image.update(number, position))


def _precision(layout: Layout, record: Round) -> float:
    """Return a round's precision. Checkpoints may be coarser than the manifest, but no single client decides that."""
    sent = min((ROUNDING[sender.update.dtype] for _, sender in record.aggregated if sender.update), default=0.0)
    return max(_FLOAT32, layout.precision, ROUNDING[record.model.dtype] if record.model else 0.0, sent)
