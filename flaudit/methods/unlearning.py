"""Published repairs that need only the log. Each is told whom to forget, and leaves buffers as they are."""

from collections.abc import Collection, Iterator
from itertools import islice

import numpy as np

from flaudit.aggregation import Vector, weighted_sum
from flaudit.errors import InsufficientEvidenceError
from flaudit.roundlog import RoundLog
from flaudit.roundlog.schema import Round


def subtract(log: RoundLog, released: int, clients: Collection[str], rounds: Collection[int], rho: float) -> Vector:
    """Return rho times the released model less the clients' updates in those rounds.

    This is equation 8 of Zeng et al. (2022), with each update's logged weight for 1 / |S|.
    """
    weights = np.array(log.model(released))
    for record in _rounds_until(log, released):
        if record.round in rounds:
            gain = log.run.aggregation.lasting_gain(released - record.round)
            weights[: log.layout.parameter_count] -= gain * contribution(log, record, clients)
    weights[: log.layout.parameter_count] *= rho
    return weights


def fast_fedul(log: RoundLog, released: int, clients: Collection[str], skew: float) -> Vector:
    """Return the model after Fast-FedUL (Huynh et al., 2024, arXiv 2405.18040).

    A negative `skew` follows the authors' code, where earlier corrections decay by it, times the
    honest clients' share, until the last round with an attacker. A positive one follows the paper's
    Algorithm 2, where they grow by it and the other clients' weights are renormalised.
    """
    count = log.layout.parameter_count
    correction = np.zeros(count, np.float32)
    records = list(_rounds_until(log, released))
    shares = [sum(one.weight or 0.0 for _, one in record.aggregated if one.client in clients) for record in records]
    last = max((at for at, share in enumerate(shares) if share), default=-1)
    for record, share in list(zip(records, shares, strict=True))[: last + 1 if skew < 0 else None]:
        correction *= 1 + skew * (1 - share if skew < 0 else 1)
        correction -= contribution(log, record, clients)
        if skew > 0 and 0 < share < 1:
            others = {one.client for _, one in record.aggregated} - set(clients)
            correction += share / (1 - share) * contribution(log, record, others)
    weights = np.array(log.model(released))
    weights[:count] += log.run.aggregation.lasting_gain(0) * correction
    return weights


def _rounds_until(log: RoundLog, released: int) -> Iterator[Round]:
    return (record for record in islice(log.rounds.values(), 1, None) if record.round <= released)


def contribution(log: RoundLog, record: Round, clients: Collection[str]) -> Vector:
    """Return these clients' part of a round's aggregate, over the parameters."""
    count = log.layout.parameter_count
    chosen = [(position, one) for position, one in record.aggregated if one.client in clients]
    if any(one.update is None for _, one in chosen):
        raise InsufficientEvidenceError(f"this repair needs the accused's updates, which round {record.round} lacks")
    updates = (log.update(record.round, position)[:count] for position, _ in chosen)
    return weighted_sum(updates, [one.weight or 0.0 for _, one in chosen], count)
