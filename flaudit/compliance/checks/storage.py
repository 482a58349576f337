"""What the log holds, and for how long."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

from flaudit.compliance.dates import Period
from flaudit.compliance.facts import UNATTENDED, UNDATED, Facts, Observation, missing
from flaudit.compliance.law import LAW, covers


def unbroken_record(facts: Facts) -> Iterator[Observation]:
    """Opening the log has checked its chain of digests; this asks whether the chain holds everything."""
    log = facts.log
    yield Observation("evidenced", "Each round has its time and participants, in one sealed chain of digests.")
    for number in facts.unattended_rounds:
        if number in log.rounds:
            yield Observation("unknown", UNATTENDED, rounds=[number])
        else:
            yield Observation("gap", "These rounds are not recorded.", rounds=[number])
    if flawed := [number for number, outline in log.rounds.outlines.items() if outline.has_gap]:
        # The log's own words can hold a client's id.
        note = "The log says that something in or before these rounds was not recorded; flaudit info gives its reasons."
        yield Observation("gap", note, rounds=flawed)
    if undated := [number for number in list(log.rounds)[1:] if number not in facts.times]:
        yield Observation("unknown", UNDATED, rounds=undated)
    if not log.sealed:
        yield Observation("unknown", "The log is not sealed, so later rounds may be missing.")


def update_retention(facts: Facts) -> Iterator[Observation]:
    """No stored update is older than the declared period."""
    return _retention(facts, "update", _rounds_with_updates(facts), facts.manifest.controls.update_retention_days)


def checkpoint_retention(facts: Facts) -> Iterator[Observation]:
    """No trained model is older than the declared period."""
    return _retention(facts, "checkpoint", facts.log.checkpoints[1:], facts.manifest.controls.checkpoint_retention_days)


def record_retention(facts: Facts) -> Iterator[Observation]:
    """The declared period reaches each minimum. One that is not yet in force counts only if no other is."""
    operator, days = facts.manifest.operator, facts.manifest.controls.record_retention_days
    if days is None:
        yield missing("controls.record_retention_days")
        return
    regimes = [regime for regime in LAW.record_days if covers(regime, operator)]
    for regime in [law for law in regimes if LAW.start_of(law, operator) <= facts.as_of] or regimes:
        if days < (least := LAW.record_days[regime]):
            yield Observation("gap", f"Records are kept for {days} days; {LAW.acts[regime].name} asks for {least}.")
        else:
            yield Observation("declared", f"Records are kept for {days} days.")


def secure_aggregation(facts: Facts) -> Iterator[Observation]:
    """Under secure aggregation, the server never has a single update to store."""
    declared = facts.log.run.aggregation.secure or facts.manifest.controls.secure_aggregation
    if declared is None:
        yield missing("controls.secure_aggregation")
    elif not declared:
        yield Observation("not_applicable", "Secure aggregation is not claimed.")
    elif rounds := _rounds_with_updates(facts):
        yield Observation("gap", "Secure aggregation is declared, yet the log holds single updates.", rounds=rounds)
    else:
        yield Observation("declared", "The log holds no single update. It cannot show what the server saw.")


def _rounds_with_updates(facts: Facts) -> list[int]:
    return [number for number, outline in facts.log.rounds.outlines.items() if outline.stored]


def _retention(facts: Facts, what: str, rounds: Sequence[int], days: int | None) -> Iterator[Observation]:
    if not rounds:
        yield Observation("not_applicable", f"The log holds no {what}.")
    elif days is None:
        yield missing(f"controls.{what}_retention_days")
    else:
        oldest = facts.today.start - timedelta(days=days)
        fault = f"The log holds {what}s older than the declared {days} days."
        yield Observation("evidenced", f"No {what} in this log is older than the declared {days} days.")
        yield from facts.keep_off("before", Period(oldest, oldest), None, rounds, fault)
