"""Naming suspects without their updates: who took part in the attack rounds too often for chance."""

import math
from collections.abc import Collection

from flaudit.roundlog.attendance import Attendance


def attendance_p_values(attendance: Attendance, attack_rounds: Collection[int]) -> dict[str, float]:
    """Return Fisher's exact test, times the number of clients, for each client that was in an attack round."""
    attacked, p_values = set(attendance.rounds).intersection(attack_rounds), {}
    for client, rounds in attendance.aggregated.items():
        if hits := len(attacked.intersection(rounds)):
            chance = _at_least(hits, len(attendance.rounds), len(attacked), len(rounds))
            p_values[client] = min(1.0, chance * len(attendance.aggregated))
    return p_values


def _at_least(hits: int, total: int, marked: int, drawn: int) -> float:
    """Return the hypergeometric tail, in exact integers; importing scipy.stats would take most of a second."""
    ways = sum(math.comb(marked, k) * math.comb(total - marked, drawn - k) for k in range(hits, min(marked, drawn) + 1))
    return ways / math.comb(total, drawn)
