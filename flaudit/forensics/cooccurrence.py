"""Naming suspects without their updates: who took part in the attack rounds too often for chance."""

import math
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from flaudit.roundlog import RoundLog


class Attendance(NamedTuple):
    """One client's part in the attack rounds.

    Attributes:
        hits: The attack rounds in which it was aggregated.
        rounds: In how many rounds it was aggregated at all.
        p_value: The chance of so many hits if its rounds had nothing to do with the attack,
            times the number of clients, and at most 1.
    """

    hits: list[int]
    rounds: int
    p_value: float


def attendance(log: RoundLog, released: int, attack_rounds: Collection[int]) -> dict[str, Attendance]:
    """Run Fisher's exact test on each client, with Bonferroni's correction."""
    known, attended = set(), defaultdict(list)
    for number, record in log.rounds.items():
        if record.participants and number <= released:
            known.add(number)
            for _, participant in record.aggregated:
                attended[participant.client].append(number)
    attacked = known.intersection(attack_rounds)
    results = {}
    for client, numbers in attended.items():
        hits = [number for number in numbers if number in attacked]
        chance = _at_least(len(hits), len(known), len(attacked), len(numbers)) if hits else 1.0
        results[client] = Attendance(hits, len(numbers), min(1.0, chance * len(attended)))
    return results


def _at_least(hits: int, total: int, marked: int, drawn: int) -> float:
    """Return the hypergeometric tail, in exact integers; importing scipy.stats would take most of a second."""
    ways = sum(math.comb(marked, k) * math.comb(total - marked, drawn - k) for k in range(hits, min(marked, drawn) + 1))
    return ways / math.comb(total, drawn)
