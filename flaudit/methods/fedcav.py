"""FedCav's check of the losses that clients report, as Zeng et al. (2022, section III-C) describe it."""

from dataclasses import dataclass

from flaudit.roundlog import RoundLog
from flaudit.support.records import rounded


@dataclass(frozen=True)
class LossCheck:
    """One global model, as the clients of the next round found it.

    Attributes:
        round: The round that made the model.
        reports: How many clients reported a loss on it.
        mean: Of their losses.
        share_above: The share of them above every loss reported on the model before, if any was.
        abnormal: Whether that is half or more.
    """

    round: int
    reports: int
    mean: float
    share_above: float | None
    abnormal: bool | None


def check_losses(log: RoundLog, released: int, name: str) -> list[LossCheck]:
    """Check each model, up to the released one, on which clients reported the metric of this name."""
    losses = {
        number - 1: [
            sender.metrics[name] for sender in record.participants or () if sender.metrics and name in sender.metrics
        ]
        for number, record in log.rounds.items()
        if 0 < number <= released + 1
    }
    checks = []
    for number, now in losses.items():
        if now:
            highest = max(losses.get(number - 1, ()), default=None)
            share = None if highest is None else sum(loss > highest for loss in now) / len(now)
            mean = rounded(sum(loss / len(now) for loss in now))
            checks.append(LossCheck(number, len(now), mean, share, None if share is None else share >= 0.5))
    return checks
