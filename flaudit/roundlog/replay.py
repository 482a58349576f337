"""Replaying each round's aggregation, which must give the next global model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from flaudit.aggregation import Aggregation, ServerOptimizer, Vector, combine
from flaudit.errors import RuleError
from flaudit.roundlog.ahead import HashingAhead
from flaudit.roundlog.arrays import AnyArray
from flaudit.roundlog.layout import Layout
from flaudit.roundlog.reader import RoundLog
from flaudit.roundlog.schema import Round
from flaudit.support.progress import tracked

_FLOAT32_SLACK = 16 * float(np.finfo(np.float32).eps)  # Servers sum in other orders, and from full weights.
_SMALLEST = float(np.finfo(np.float32).smallest_subnormal)  # A model of zeros has no tolerance.
_STEP_SLACK = 1e-3  # An optimizer's moments carry rounding errors from round to round.
_CANCELLING = 100  # Times the step; honest updates together are a few times as long as it.
_EXCERPT = 2**14


def excerpt_stride(count: int) -> int:
    """Return the spacing of an excerpt of so many values. It is odd, so as to meet every column."""
    return count // _EXCERPT | 1


def excerpt(vector: AnyArray) -> Vector:
    """Return a copy of evenly spaced coordinates. Every rule works by coordinate, so it holds for these too."""
    with np.errstate(over="ignore"):
        return np.array(vector[:: excerpt_stride(len(vector))], np.float32)


def length(vector: Vector) -> float:
    """Return the Euclidean norm, without overflow or underflow for any finite float32 vector."""
    with np.errstate(over="ignore", invalid="ignore"):
        quick = float(np.linalg.norm(vector))
        return quick if 1e-12 < quick < np.inf else float(np.linalg.norm(vector.astype(np.float64)))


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


class Replay:
    """Follows a log from round to round. Vectors may be parameters, or any linear image of them."""

    def __init__(self, settings: Aggregation, layout: Layout, first_round: int, size: int) -> None:
        self._settings = settings
        self._rounding = layout.precision + _FLOAT32_SLACK
        self._size = size
        self._optimizer = ServerOptimizer(settings, size)
        self._last = first_round
        self._in_step = first_round == 0  # Whether the optimizer's moments are known.

    def residual(
        self, record: Round, update_at: Callable[[int], Vector], step: Vector | None, model_length: float
    ) -> Residual | None:
        """Replay the next round.

        Args:
            record: The round; pass every round after the first, in order.
            update_at: Returns the update at a position in the round's list.
            step: The logged change of the global model, or None if either end is not stored.
            model_length: The length of the global model, which sets the rounding error.

        Returns:
            None where the log cannot say: noise, an unknown rule, missing arrays, a model
            that is not finite, or enormous updates that cancel out.
        """
        settings = self._settings
        self._in_step &= record.round == self._last + 1 and record.has_all_updates
        self._last = record.round
        if not (settings.can_replay and record.has_all_updates and (self._in_step or settings.optimizer == "sgd")):
            return None
        weights = [one.weight or 0.0 for _, one in record.aggregated]
        with np.errstate(over="ignore", invalid="ignore"):
            aggregate = combine(settings, (update_at(at) for at, _ in record.aggregated), weights, self._size)
            replayed = self._optimizer.step(aggregate) if weights else aggregate
            if step is None or not np.isfinite(logged := length(step)):
                return None
            tolerance = self._rounding * model_length + _STEP_SLACK * logged
            residual = Residual(record.round, length(replayed - step), logged, tolerance)
        if residual.passes or not self._is_drowned(record, update_at, residual):
            return residual
        self._in_step = False
        return None

    def _is_drowned(self, record: Round, update_at: Callable[[int], Vector], residual: Residual) -> bool:
        """Return whether enormous updates cancel out, so that the order of the sum decides what is left.

        Two clients could otherwise make any log invalid.
        """
        settings = self._settings
        terms = sum(abs(one.weight or 0.0) * length(update_at(at)) for at, one in record.aggregated)
        reach = terms * settings.learning_rate
        rounding = _FLOAT32_SLACK * reach / (settings.epsilon if settings.optimizer == "adam" else 1)
        is_cancelled = settings.sums_updates and _CANCELLING * residual.step < reach < np.inf
        return is_cancelled and residual.distance <= residual.tolerance + rounding


def replay_log(log: RoundLog) -> Iterator[tuple[int, Residual | None]]:
    """Yield each round's number and residual, holding two global models and one update at a time."""
    count = log.layout.parameter_count
    return _replay(log, lambda number: log.model(number)[:count], lambda number, at: log.update(number, at)[:count])


def check_replay(log: RoundLog) -> list[Residual]:
    """Return the residual of each round that can be replayed, or refuse the first that fails."""
    residuals = []
    with HashingAhead(log) as ahead:
        for _, (_, residual) in zip(
            tracked(ahead.rounds(), "replaying", len(log.rounds)), replay_log(log), strict=True
        ):
            if residual is not None:
                residual.check()
                residuals.append(residual)
    return residuals


def check_excerpts(
    log: RoundLog, last: int, model: Callable[[int], Vector], update: Callable[[int, int], Vector]
) -> None:
    """Replay the rounds up to `last` on excerpts of their models and updates, and in full only if one fails."""
    quick, count = _replay(log, model, update), sum(number <= last for number in log.rounds)
    if log.run.aggregation.can_replay and not all(one is None or one.passes for _, one in islice(quick, count)):
        for _, residual in islice(replay_log(log), count):
            if residual is not None:
                residual.check()


def _replay(
    log: RoundLog, model: Callable[[int], Vector], update: Callable[[int, int], Vector]
) -> Iterator[tuple[int, Residual | None]]:
    first, *later = log.rounds
    start = model(first)
    replay = Replay(log.run.aggregation, log.layout, first, len(start))
    before: Vector | None = start
    yield first, None
    for number in later:
        after = model(number) if log.rounds[number].model else None
        step, scale = None, 0.0
        if before is not None and after is not None and number - 1 in log.rounds:
            with np.errstate(over="ignore", invalid="ignore"):
                step, scale = after - before, length(after)
        yield number, replay.residual(log.rounds[number], partial(update, number), step, scale)
        before = after
