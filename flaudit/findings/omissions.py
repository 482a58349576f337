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
    for skipped in findings.each(Skipped):
        alike = found.setdefault(skipped.reason, Omission(skipped.reason, skipped.detail))
        alike.count += 1
        if skipped.round is not None:
            alike.rounds.add(skipped.round)
        if skipped.client:
            alike.clients[skipped.client] = None
    return list(found.values())


def unlisted_cautions(findings: Findings) -> list[str]:
    """Return the verdict's cautions, apart from those that only repeat an omission."""
    listed = {omission.detail for omission in omissions_of(findings)}
    return [caution for caution in (findings.verdict and findings.verdict.cautions) or () if caution not in listed]
