"""What a log's own records give reason to doubt, as findings."""

from collections.abc import Iterator

from flaudit.findings.schema import Skipped
from flaudit.roundlog import RoundLog
from flaudit.roundlog.oddities import oddities_of


def missing_seal(log: RoundLog) -> Iterator[Skipped]:
    """Yield a record if the log may go on."""
    if not log.sealed:
        yield Skipped(reason="unsealed-log", detail="The log was not sealed; later rounds may be missing.")


def recorded_doubts(log: RoundLog, released: int) -> Iterator[Skipped]:
    """Yield each marked gap, duplicated update and absurd claim up to the released model."""
    for number, record in log.rounds.items():
        if number > released:
            return
        if record.gap:  # Its own words may hold a client's id, which a report may have to withhold.
            yield Skipped(reason="gap", detail="The log marks a gap here; flaudit info says why.", round=number)
        for client, reason, deed in oddities_of(record):
            yield Skipped(reason=reason, detail=f"The client {deed}.", round=number, client=client)
