"""Which client took part in which rounds."""

from dataclasses import dataclass, field
from itertools import compress

from flaudit.roundlog.reader import RoundLog

RoundsByClient = dict[str, list[int]]
"""In order of the clients' first appearance. Each round is listed once, however often the client replied."""


@dataclass(frozen=True)
class Attendance:
    """Each client's rounds, by how far it got in them.

    Attributes:
        sampled: It was sent the global model.
        sent: It replied, whether or not the server used its update.
        aggregated: Its update went into the model.
        stored: The log holds its update.
        rounds: The rounds for which anyone is listed.
    """

    sampled: RoundsByClient = field(default_factory=dict)
    sent: RoundsByClient = field(default_factory=dict)
    aggregated: RoundsByClient = field(default_factory=dict)
    stored: RoundsByClient = field(default_factory=dict)
    rounds: list[int] = field(default_factory=list)


def attendance_of(log: RoundLog, until: int | None = None) -> Attendance:
    """Return the attendance up to and including a round, from one pass over the records."""
    found = Attendance()
    tables = found.sampled, found.sent, found.aggregated, found.stored
    for number in log.rounds:
        if until is not None and number > until:
            break
        if participants := log.rounds[number].participants:
            found.rounds.append(number)
        for entry in participants or ():
            reached = True, entry.status != "no-reply", entry.status == "aggregated", entry.update is not None
            for table in compress(tables, reached):
                rounds = table.setdefault(entry.client, [])
                if number not in rounds[-1:]:
                    rounds.append(number)
    return found
