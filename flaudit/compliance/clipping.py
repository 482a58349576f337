"""Finding updates that were not clipped. A log stores an update as it came, and any clipping in its weight."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from flaudit.findings import Findings
from flaudit.findings.schema import Push
from flaudit.roundlog import RoundLog
from flaudit.roundlog.schema import Participant
from flaudit.support.progress import tracked


def unclipped_updates(log: RoundLog, findings: Findings, bound: float) -> Iterator[tuple[int, str]]:
    """Yield the round and the client of each update that counted for more than the bound allows."""
    known = {(push.round, push.client): push.norm for push in findings.each(Push)}
    slack = 1 + max(1e-3, log.layout.precision)
    for number, record in tracked(log.rounds.items(), "measuring updates", len(log.rounds)):
        stored = [(at, sender) for at, sender in record.aggregated if sender.update is not None]
        # A client's several replies share a key, so those are measured anew.
        replies = Counter(sender.client for _, sender in record.updates)
        norms = [known.get((number, sender.client)) if replies[sender.client] == 1 else None for _, sender in stored]
        excess = [(norm or _norm(log, number, at)) / bound for norm, (at, _) in zip(norms, stored, strict=True)]
        senders = [sender for _, sender in stored]
        if log.run.aggregation.sums_updates and all(sender.weight is not None for sender in senders):
            excess = _after_weighting(senders, excess, slack)
        yield from (
            (number, sender.client) for sender, times in zip(senders, excess, strict=True) if not times <= slack
        )


def _norm(log: RoundLog, number: int, position: int) -> float:
    return float(np.linalg.norm(log.update(number, position)[: log.layout.parameter_count].astype(np.float64)))


def _after_weighting(senders: Sequence[Participant], excess: Sequence[float], slack: float) -> list[float]:
    """Return each update's length over the bound, less any clipping that the weights can explain.

    The log does not give a client's share before clipping, so two readings are tried: that the shares
    sum to at most 1, and that they follow the claimed weights at the round's highest rate.
    """
    weights = [sender.weight or 0.0 for sender in senders]
    if sum(weight * max(times, 1) for weight, times in zip(weights, excess, strict=True)) <= slack:
        return [0.0] * len(senders)
    rates = [weight / (sender.claimed_weight or 1) for weight, sender in zip(weights, senders, strict=True)]
    is_rated = len({sender.claimed_weight is None for sender in senders}) == 1 and abs(sum(weights) - 1) > slack - 1
    highest = max(rates) or 1.0
    return [times * (rate / highest if is_rated else bool(rate)) for times, rate in zip(excess, rates, strict=True)]
