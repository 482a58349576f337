"""What could not be judged, by reason. A long log can have a record of that for every round."""

from dataclasses import dataclass, field

from flaudit.findings.case import Findings
from flaudit.findings.schema import Skipped


@dataclass
class Omission:
    """The skipped records of one reason, with the first one's detail. Clients are in order of appearance."""

    reason: str
    detail: str
    count: int = 0
    rounds: set[int] = field(default_factory=set)
    clients: dict[str, None] = field(default_factory=dict)


def omissions_of(findings: Findings) -> list[Omission]:
    """Return one for each reason."""
    found: dict[str, Omission] = {}
    for one in findings.each(Skipped):
        alike = found.setdefault(one.reason, Omission(one.reason, one.detail))
        alike.count += 1
        if one.round is not None:
            alike.rounds.add(one.round)
        if one.client:
            alike.clients[one.client] = None
    return list(found.values())
