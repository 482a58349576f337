"""Theorem 1 of Zeng et al. (2022): how far subtraction leaves the model from a healthy one."""

import math
from collections.abc import Collection
from dataclasses import astuple, dataclass

import numpy as np

from flaudit.aggregation import length
from flaudit.methods.unlearning import contribution, subtract
from flaudit.roundlog import RoundLog


@dataclass(frozen=True)
class Bound:
    """Euclidean lengths over the parameters.

    The healthy model is that of equation 10: each round averages the other clients' updates *as logged*.
    It is not the model that training without the attackers would give, as later updates would differ.

    Attributes:
        distance: Between the repaired model and the healthy one.
        theorem: The bound as the paper states it: the number of attack rounds, times their longest honest mean
            update. It holds for rho = 1.
        corrected: A bound for any rho, and the same as `theorem` for rho = 1.
    """

    distance: float
    theorem: float
    corrected: float


def subtraction_bound(
    log: RoundLog, released: int, clients: Collection[str], rounds: Collection[int], rho: float
) -> Bound | None:
    """Return the bound for `subtract` with the same arguments, or None if the log does not allow one.

    With h_t the honest mean update of an attack round, a_t the attackers' share of its weight, and q the starting
    model plus the steps of all other rounds, healthy - repaired = (1 - rho) q + sum (1 - rho (1 - a_t)) h_t.
    Equation 11 drops the first term, and takes each factor in the second to be at most 1 in size.
    """
    rule, count = log.run.aggregation, log.layout.parameter_count
    attacked = [
        record
        for number, record in log.rounds.items()
        if number in rounds and number <= released and any(sender.client in clients for _, sender in record.aggregated)
    ]
    if not rule.is_linear or not all(record.has_all_updates for record in attacked):
        return None
    quiet, honest_steps = np.array(log.model(released)[:count]), np.zeros(count, np.float32)
    longest, factor = 0.0, 1.0
    for record in attacked:
        gain = rule.lasting_gain(released - record.round)
        weights = {sender.client: abs(sender.weight or 0.0) for _, sender in record.aggregated}
        honest = weights.keys() - set(clients)
        kept = gain * contribution(log, record, honest)
        quiet -= kept + gain * contribution(log, record, clients)
        if honest_weight := sum(weights[client] for client in honest):
            share = honest_weight / sum(weights.values())
            honest_steps += kept / share
            longest, factor = max(longest, length(kept) / share), max(factor, abs(1 - rho * share))
    theorem = len(attacked) * longest
    repaired = subtract(log, released, clients, rounds, rho)[:count]
    bound = Bound(length(quiet + honest_steps - repaired), theorem, abs(1 - rho) * length(quiet) + factor * theorem)
    return bound if all(map(math.isfinite, astuple(bound))) else None
