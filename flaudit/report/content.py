"""Everything that a report says, as data. `--format json` writes exactly this."""

from dataclasses import dataclass
from datetime import date, datetime
from typing import Literal

from pydantic import JsonValue

from flaudit.compliance.audit import Result
from flaudit.compliance.clocks import Clock
from flaudit.compliance.lineage import Lineage
from flaudit.findings.schema import Repair, Sample, Step

Outcome = Literal["backdoor", "no-evidence", "inconclusive", "not-investigated"]


@dataclass(frozen=True)
class Suspect:
    """A flagged client. The basis is `updates`, `co-occurrence`, `analyst` or a published method."""

    client: str
    score: float
    p_value: float | None
    rounds: list[int]
    rejected_rounds: list[int]
    rounds_attended: int
    basis: str


@dataclass(frozen=True)
class Unjudged:
    """Things that could not be judged, for one reason."""

    reason: str
    detail: str
    rounds: list[int]
    clients: list[str]


@dataclass(frozen=True)
class Exhibit:
    """A file that the report rests on."""

    kind: str
    path: str
    sha256: str


@dataclass(frozen=True, kw_only=True)
class Incident:
    """What the findings say. Only the verdict `backdoor` comes with rounds or suspects."""

    verdict: Outcome
    reason: str
    evidence: dict[str, float]
    samples: list[Sample]
    attack_rounds: list[int]
    first_attack_at: datetime | None
    last_attack_at: datetime | None
    suspects: list[Suspect]
    repair: Repair | None
    metrics: dict[str, float]
    unjudged: list[Unjudged]
    is_edited: bool


@dataclass(frozen=True, kw_only=True)
class Report:
    """An incident, if one was investigated, and the checks of the log against the manifest."""

    format: str = "flaudit-report"
    version: str = "1.0"
    tool_version: str
    as_of: date
    is_pseudonymous: bool
    operator: dict[str, JsonValue]
    aware_at: str | None
    rounds: int
    clients: int
    incident: Incident
    warnings: list[str]
    clocks: list[Clock]
    lineages: list[Lineage]
    checks: list[Result]
    exhibits: list[Exhibit]
    steps: list[Step]

    @property
    def gaps(self) -> list[Result]:
        """The rules that the log or the manifest contradicts."""
        return [result for result in self.checks if result.status == "gap"]

    @property
    def unknowns(self) -> list[Result]:
        """The rules that could not be decided."""
        return [result for result in self.checks if result.status == "unknown"]
