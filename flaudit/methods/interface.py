"""What a method is given, and what it must give, at each stage. `catalogue` lists the methods."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

from flaudit.aggregation import Vector
from flaudit.findings import Findings
from flaudit.findings.schema import ClientFinding, Finding, Verdict
from flaudit.roundlog import RoundLog
from flaudit.scan.rows import Scan

if TYPE_CHECKING:
    from flaudit.behaviour.probe import Probe
    from flaudit.behaviour.reference import ReferenceData
    from flaudit.methods.influence.tracing import Trace


class Case(Protocol):
    """The evidence, and the findings so far. Each costly part is derived when a method first asks for it."""

    log: RoundLog
    released: int
    findings: Findings

    @property
    def probe(self) -> "Probe":
        """The behaviour under inquiry."""

    @property
    def reference(self) -> "ReferenceData | None":
        """The operator's clean data."""

    @property
    def scan(self) -> Scan:
        """The pass over the log."""

    @property
    def trace(self) -> "Trace":
        """The default method's view of the scan."""

    def is_untargeted(self, accused: Mapping[str, Collection[int]]) -> bool:
        """Return whether these clients' updates in these rounds are known to do damage that can have no target."""

    def is_damaged(self) -> bool:
        """Return whether updates that harm the model at large were sent shortly before its release."""


class Candidate(NamedTuple):
    """A model that might be the repair. `strength` says how much of a direction was taken out of it."""

    name: str
    weights: Vector
    strength: float | None = None


Judge = Callable[..., Iterable[Finding]]
"""Takes a `Case`, and its own options by name. It yields records of rounds, or of clients."""
Repairer = Callable[..., Iterable[Candidate]]
"""Takes a `Case`, an `Accusation`, the `Checker` that will test its candidates, and its own options by name."""


def uncalibrated_verdict(case: Case, clients: list[ClientFinding], method: str) -> Verdict:
    """Return the verdict of a method that names attackers at no stated false-alarm rate."""
    count, earlier = sum(client.flagged for client in clients), case.findings.verdict
    reason = f"The {method} method flags {count} of {len(clients)} clients. It has no stated false-alarm rate."
    # Naming nobody does not clear rounds that were flagged, or a doubt that was raised.
    is_open = not clients or case.findings.flagged_rounds or (earlier and earlier.verdict != "no-evidence")
    return Verdict(verdict="backdoor" if count else "inconclusive" if is_open else "no-evidence", reason=reason)
