"""Where no replay is possible: whatever the server's rule, the updates must on the whole point along its steps."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flaudit.aggregation import Vector, length
from flaudit.errors import RuleError
from flaudit.roundlog.reader import RoundLog

_SIGNIFICANT = 4.0  # Standard deviations of the cosine between unrelated vectors.
_FREE_COORDINATES = 1000  # Trained weights move together, so more coordinates than this are no further evidence.
_SAME = 0.99
_SAMPLED = 5


def _unit(vector: Vector) -> Vector:
    norm = length(vector)
    return np.divide(vector, norm, dtype=np.float32) if 1e-37 < norm < 1e38 else np.zeros_like(vector)


def _headings(step: Vector, earlier: Vector | None) -> list[Vector]:
    """Return a step's direction, and that of its new part: what the momentum of the step before cannot explain."""
    heading = _unit(step)
    if earlier is None:
        return [heading, heading]
    carried = _unit(earlier)
    return [heading, _unit(heading - (heading @ carried) * carried)]


def _centres(updates: Iterable[tuple[float, Vector]], heading: Vector) -> list[Vector]:
    """Return where the updates point by their weights, which is what a mean follows, and by an equal vote."""
    weighted, voted = np.zeros_like(heading), np.zeros_like(heading)
    for weight, update in updates:
        direction = _unit(update)
        if direction @ heading > _SAME:  # The server picked this one, as Krum does.
            return [direction, direction]
        if direction.any():
            weighted += np.float32(weight) * update
            voted += direction
    return [_unit(weighted), _unit(voted)]


class Directions:
    """Compares updates with steps, stretch by stretch between stored models, on any linear image of the vectors.

    Args:
        is_noisy: Whether the server adds noise. Even a tiny cosine is evidence then, since noise has no direction.
    """

    def __init__(self, *, is_noisy: bool) -> None:
        self._is_noisy, self._width = is_noisy, 0
        self._stretches: list[Sequence[int]] = []
        self._cosines: list[NDArray[np.float64]] = []  # Of each centre with each heading.
        self._shifted: list[tuple[float, float]] = []  # Of the vote with the next step, and with the one before.
        self._last: tuple[Vector, Vector] | None = None

    @np.errstate(over="ignore", invalid="ignore")
    def add(
        self, rounds: Sequence[int], updates: Iterable[tuple[float, Vector]], step: Vector, earlier: Vector | None
    ) -> None:
        """Take in the weights and updates that some rounds aggregated, their step, and the step before it."""
        headings = _headings(step, earlier)
        if not headings[0].any():
            return
        centres = _centres(updates, headings[0])
        (_, vote), (_, news) = centres, headings
        if self._last and self._stretches[-1][-1] + 1 == rounds[0]:
            self._shifted.append((float(self._last[0] @ news), float(vote @ self._last[1])))
        self._cosines.append(np.array([[float(centre @ heading) for heading in headings] for centre in centres]))
        self._stretches.append(rounds)
        self._last, self._width = (vote, news), len(step)

    def aligned_rounds(self) -> list[int]:
        """Return the rounds whose updates are shown to point along their steps.

        Raises:
            RuleError: On the whole, the updates clearly point against the steps, or along those of other rounds.
        """
        if not self._cosines:
            return []
        # Clients pull back against the noise that momentum carries on, so under noise only the new part counts.
        means = np.mean(self._cosines, axis=0)[:, int(self._is_noisy) :]
        along, against = float(means.max()), -float(means.min())
        shifted = np.mean(self._shifted, axis=0) if self._shifted else np.zeros(2)
        self._check_shift(shifted, float(np.abs(means[:, -1]).max()), along)
        if against > 3 * along:
            is_leftover = self._is_noisy and against < -shifted[1] / 2  # Of the pull against the last step's noise.
            if self._is_clear(against, len(self._cosines)) and not is_leftover:
                raise self._refusal(
                    f"the updates point against the global model's steps (cosine {-against:.2g}), so their sign looks "
                    "reversed; gradients, and the old model minus the new, need the payload negative-delta",
                )
            return []
        if not self._is_significant(along, len(self._cosines)):
            return []
        stretches = zip(self._stretches, self._cosines, strict=True)
        return [number for rounds, cosines in stretches if cosines.max() > -along / 2 for number in rounds]

    def _check_shift(self, shifted: NDArray[np.float64], own: float, along: float) -> None:
        best, count = float(shifted.max()), len(self._shifted)
        lead = math.atanh(_SAME * best) - 1.5 * math.atanh(_SAME * own)  # Neighbouring steps are alike anyway.
        if best > along and self._is_clear(best, count) and self._is_significant(lead / 2, count):
            raise self._refusal(
                f"the updates point along the step of the round {('after', 'before')[shifted.argmax()]} theirs "
                f"(cosine {best:.2g}, against {own:.2g}), so the round numbers look shifted; "
                f"in a conversion, {('raise', 'lower')[shifted.argmax()]} --client-offset by 1",
            )

    def _refusal(self, cause: str) -> RuleError:
        doubt = ". Under noise, a reversed sign and shifted rounds look alike, so check both" * self._is_noisy
        return RuleError("RL-016", cause + doubt)

    def _is_significant(self, cosine: float, count: int) -> bool:
        width = self._width if self._is_noisy else min(self._width, _FREE_COORDINATES)
        return cosine * math.sqrt(width * count) > _SIGNIFICANT

    def _is_clear(self, cosine: float, count: int) -> bool:
        """Return whether a mean cosine is enough to refuse a log. A few odd rounds happen to honest ones."""
        # Within a longer stretch, clients pull back against that stretch's own noise.
        is_diluted = self._is_noisy and all(len(rounds) == 1 for rounds in self._stretches)
        return self._is_significant(cosine, count) and (is_diluted or cosine > 0.2 + 0.6 / count)


@np.errstate(over="ignore", invalid="ignore")
def check_payload(log: RoundLog, numbers: Sequence[int]) -> None:
    """Refuse updates that are the global model or its opposite, judging by a few of each of a few of these rounds.

    A growing model points along its own steps, so direction alone would pass them.
    """
    count, signs = log.layout.parameter_count, []
    for number in _spread(numbers):
        end = min(stored for stored in log.checkpoints if stored >= number)
        model = log.model(log.checkpoint_before(number))[:count]
        heading = _unit(log.model(end)[:count] - model)
        for position, _ in _spread(log.rounds[number].updates):
            update = log.update(number, position)[:count]
            sign = 1 if update @ model > 0 else -1
            is_model = length(update - sign * model) < length(model) / 2 and _unit(update) @ heading < 0.9
            signs.append(sign if is_model else 0)
    for sign, cause in (
        (1, "the global model, so full weights seem declared as deltas; they need the payload weights"),
        (-1, "the opposite of the global model, so deltas seem declared as full weights; they need the payload delta"),
    ):
        if signs.count(sign) > len(signs) / 2 and count > _SIGNIFICANT**2:
            raise RuleError("RL-016", f"most updates are nearly {cause}")


def _spread(items: Sequence[Any]) -> Sequence[Any]:
    return items[:: max(1, math.ceil(len(items) / _SAMPLED))]
