"""Replaying each round's aggregation, which must give the next global model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from flaudit.aggregation import Aggregation, ServerOptimizer, Vector, combine, length, weighted_sum
from flaudit.errors import RuleError
from flaudit.roundlog.ahead import HashingAhead
from flaudit.roundlog.arrays import AnyArray
from flaudit.roundlog.direction import Directions, check_payload
from flaudit.roundlog.layout import Layout
from flaudit.roundlog.reader import RoundLog
from flaudit.roundlog.schema import Round
from flaudit.roundlog.stored import update_of
from flaudit.support.progress import tracked

_FLOAT32 = float(np.finfo(np.float32).eps)
_HALF_TYPES = {"bfloat16": 2.0**-7, "float16": 2.0**-10}
_FLOAT32_SLACK = 16 * _FLOAT32  # Servers sum in other orders, and from full weights.
_SMALLEST = float(np.finfo(np.float32).smallest_subnormal)  # A model of zeros has no tolerance.
_STEP_SLACK = 1e-3  # An optimizer's moments carry rounding errors from round to round.
_CANCELLING = 100  # Times the step; honest updates together are a few times as long as it.
_EXCERPT = 2**14


def excerpt(vector: AnyArray) -> Vector:
    """Return a copy of evenly spaced coordinates, for a quick hint. Only `check_replay` settles anything."""
    with np.errstate(over="ignore"):
        return np.array(vector[:: len(vector) // _EXCERPT | 1], np.float32)  # An odd stride meets every column.


@dataclass(frozen=True)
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
        scale = max(self.step, self.tolerance, _SMALLEST)
        return self.distance / scale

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

    def check(self) -> None:
        """Refuse a round that its own updates do not explain."""
        if not self.passes:
            advice = "check the updates' sign, their weights, the round numbers and the server's rule"
            raise RuleError("RL-016", f"{self.miss}; {advice}")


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
        said = [f"the updates of {_named(rounds)} {what}" for rounds, what in parts if rounds]
        return "; ".join(said) or None


def _named(rounds: Sequence[int]) -> str:
    return f"round {rounds[0]}" + (f" and {len(rounds) - 1} more" if rounds[1:] else "")


class Image(NamedTuple):
    """A log's parameters under one linear map that about keeps lengths, such as a count sketch.

    Attributes:
        update: Gives the update at a round and a position in its list.
        step: Gives a round's stored model minus the stored model before it.
        model_length: Gives the length of the parameters of a round's stored model.
    """

    update: Callable[[int, int], AnyArray]
    step: Callable[[int], Vector]
    model_length: Callable[[int], float]


class Replay:
    """Follows a log from round to round. Under a linear rule, vectors may be any linear image of the parameters."""

    def __init__(self, settings: Aggregation, layout: Layout, first_round: int, size: int) -> None:
        self._settings, self._layout, self._size = settings, layout, size
        self._optimizer = ServerOptimizer(settings, size)
        self._last = first_round
        self._in_step = first_round == 0  # Whether the optimizer's moments are known.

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
        settings = self._settings
        self._in_step &= record.round == self._last + 1 and record.has_all_updates
        self._last = record.round
        if not (settings.can_replay and record.has_all_updates and (self._in_step or settings.optimizer == "sgd")):
            return None
        weights = [sender.weight or 0.0 for _, sender in record.aggregated]
        with np.errstate(over="ignore", invalid="ignore"):
            aggregate = combine(settings, (update_at(at) for at, _ in record.aggregated), weights, self._size)
            replayed = self._optimizer.step(aggregate) if weights else aggregate
            if step is None or not np.isfinite(logged := length(step)):
                return None
            misses, precision = replayed - step, max(_FLOAT32, _precision(self._layout, record))
            if model is not None:
                misses = np.maximum(np.abs(misses) - precision * self._roundings(record, update_at, step, model), 0)
                precision = _FLOAT32
            # A server may add the updates up in the model's own type, and round each time.
            tolerance = (precision * (1 + len(weights) / 4) + _FLOAT32_SLACK) * model_length + _STEP_SLACK * logged
            residual = Residual(record.round, length(misses), logged, tolerance)
        if residual.passes or not self._is_drowned(record, update_at, residual):
            return residual
        self._in_step = False
        return None

    def _roundings(self, record: Round, update_at: Callable[[int], AnyArray], step: Vector, model: Vector) -> Vector:
        """Return the most that rounding can add to each parameter, in units of the precision."""
        weights = [abs(sender.weight or 0.0) for _, sender in record.aggregated]
        handled = weighted_sum((np.abs(update_at(at)) for at, _ in record.aggregated), weights, self._size)
        handled += np.abs(model) + np.abs(step)
        typical = length(model) / self._size**0.5  # For weights near zero, which may have been larger.
        bound = ((len(weights) + 3) / 2 * handled + 2 * typical) * np.maximum(1, self._optimizer.gain())
        return np.asarray(bound, np.float32)

    def _is_drowned(self, record: Round, update_at: Callable[[int], AnyArray], residual: Residual) -> bool:
        """Return whether enormous updates cancel out, so that the order of the sum decides what is left.

        Two clients could otherwise make any log invalid.
        """
        settings = self._settings
        terms = (abs(sender.weight or 0.0) * length(_float32(update_at(at))) for at, sender in record.aggregated)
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
        RuleError: A round does not replay, or the updates clearly contradict the steps.
    """
    numbers = [number for number in log.rounds if last is None or number <= last]
    server, precisions = log.run.aggregation, (_precision(log.layout, log.rounds[number]) for number in numbers)
    if image and (not server.can_replay or (server.is_linear and max(precisions) <= _FLOAT32)):
        with suppress(RuleError):
            quick = _Pass(log, image).check(numbers)
            if not quick.unchecked:
                return quick
    return _Pass(log).check(numbers)


def replay_log(log: RoundLog) -> Iterator[tuple[int, Residual | None]]:
    """Yield each round's number and residual, whether or not it passes. At the end, check the other rounds."""
    replay = _Pass(log)
    yield from replay.residuals(list(log.rounds))
    replay.aligned_rounds()


class _Pass:
    """One pass over a log, on an image or on every coordinate."""

    def __init__(self, log: RoundLog, image: Image | None = None) -> None:
        self._log, self._is_whole, self._count = log, image is None, log.layout.parameter_count
        self._model = lru_cache(2)(lambda number: log.model(number)[: log.layout.parameter_count])
        self._image = image or Image(self._update, self._step, lambda number: length(self._model(number)))
        self._directions = Directions(is_noisy=bool(log.run.aggregation.noise_std))
        self._open: list[int] = []  # Rounds with updates, and without a replay.
        self._before = min(log.rounds)

    def check(self, numbers: Sequence[int]) -> Replayed:
        residuals = []
        with HashingAhead(self._log, None if self._is_whole else 0) as ahead:
            hashed = tracked(ahead.rounds(), "replaying", len(numbers)) if self._is_whole else numbers
            for _, (_, residual) in zip(hashed, self.residuals(numbers), strict=False):
                if residual is not None:
                    residual.check()
                    residuals.append(residual)
        aligned = set(self.aligned_rounds())
        return Replayed(residuals, sorted(aligned.intersection(self._open)), sorted(set(self._open) - aligned))

    def aligned_rounds(self) -> list[int]:
        check_payload(self._log, [number for number in self._open if number <= self._before])
        return self._directions.aligned_rounds()

    def residuals(self, numbers: Sequence[int]) -> Iterator[tuple[int, Residual | None]]:
        log, image, (first, *later) = self._log, self._image, numbers
        yield first, None
        if (end := next((number for number in later if log.rounds[number].model), None)) is None:
            self._open = [number for number in later if log.rounds[number].updates]
            return
        size = self._count if self._is_whole else len(image.step(end))
        replay, earlier = Replay(log.run.aggregation, log.layout, first, size), None
        for number in later:
            record = log.rounds[number]
            step = image.step(number) if record.model else None
            is_single, is_half = (
                step is not None and self._before == number - 1,
                _precision(log.layout, record) > _FLOAT32,
            )
            residual = replay.residual(
                record,
                partial(image.update, number),
                step if is_single else None,
                image.model_length(number) if is_single else 0.0,
                self._model(number) if is_single and is_half and self._is_whole else None,
            )
            if residual is None and record.updates:
                self._open.append(number)
            if step is not None:
                if residual is None or is_half:  # Rounding to 16 bits can hide a whole step from the replay.
                    self._compare(range(self._before + 1, number + 1), step, earlier)
                self._before, earlier = number, step
            yield number, residual

    def _compare(self, numbers: range, step: Vector, earlier: Vector | None) -> None:
        """Compare a stretch's step with its updates, if the log has most of them."""
        rounds = self._log.rounds
        if not all(number in rounds and rounds.outlines[number].sampled is not None for number in numbers):
            return
        stored = [bool(sender.update) for number in numbers for _, sender in rounds[number].aggregated]
        if sum(stored) > len(stored) / 2:
            updates = (
                (sender.weight or 0.0, _float32(self._image.update(number, at)))
                for number in numbers
                for at, sender in rounds[number].aggregated
                if sender.update
            )
            self._directions.add(numbers, updates, step, earlier)

    def _update(self, number: int, position: int) -> AnyArray:
        stored = update_of(self._log.rounds[number], position)  # In its stored type, so that nothing is copied.
        return (self._log.read(stored) if stored else self._log.update(number, position))[: self._count]

    def _step(self, number: int) -> Vector:
        start = self._model(self._before)
        with np.errstate(over="ignore", invalid="ignore"):
            return self._model(number) - start


def _precision(layout: Layout, record: Round) -> float:
    """Return a round's precision. Checkpoints may be coarser than the manifest, but no single client decides that."""
    sent = [_HALF_TYPES.get(sender.update.dtype, 0.0) for _, sender in record.aggregated if sender.update]
    saved = _HALF_TYPES.get(record.model.dtype, 0.0) if record.model else 0.0
    return max(layout.precision, saved, min(sent, default=0.0))


def _float32(values: AnyArray) -> Vector:
    with np.errstate(over="ignore"):
        return np.asarray(values, np.float32)
