"""Naming suspects without their updates: who took part in the attack rounds too often for chance."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Sequence

from flaudit.roundlog.attendance import Attendance


def attendance_p_values(
    attendance: Attendance, attack_rounds: Collection[int], checkpoints: Sequence[int]
) -> dict[str, float]:
    """Return Fisher's exact test, times the number of clients, for each client that was in an attack round.

    Rounds between two stored models are flagged together, so they count once. A client is compared only with the
    time in which it was active, since one that joined for just that time attended it without meaning to.
    """

    def stretches(rounds: Iterable[int]) -> list[int]:
        return sorted({bisect_left(checkpoints, number) for number in rounds})

    known, p_values = stretches(attendance.rounds), {}
    attacked = stretches(set(attendance.rounds).intersection(attack_rounds))
    is_attacked = set(attacked)
    for client, rounds in attendance.aggregated.items():
        attended = stretches(rounds)
        if hits := len(is_attacked.intersection(attended)):
            total, marked = (
                bisect_right(among, attended[-1]) - bisect_left(among, attended[0]) for among in (known, attacked)
            )
            p_values[client] = min(1.0, _at_least(hits, total, marked, len(attended)) * len(attendance.aggregated))
    return p_values


def _at_least(hits: int, total: int, marked: int, drawn: int) -> float:
    """Return the hypergeometric tail; importing scipy.stats would take most of a second."""
    return sum(
        math.exp(_log_comb(marked, k) + _log_comb(total - marked, drawn - k) - _log_comb(total, drawn))
        for k in range(hits, min(marked, drawn) + 1)
    )


def _log_comb(count: int, chosen: int) -> float:
    return math.lgamma(count + 1) - math.lgamma(chosen + 1) - math.lgamma(count - chosen + 1)
