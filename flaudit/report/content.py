"""Everything that a report says, as data. `--format json` writes exactly this."""

from dataclasses import dataclass
from datetime import date, datetime
from typing import Literal

from pydantic import JsonValue

from flaudit.compliance.audit import Result
from flaudit.compliance.clocks import Clock
from flaudit.compliance.lineage import Lineage
from flaudit.findings.schema import Alert, Erasure, Repair, Sample, Step
from flaudit.report.outcome import Outcome


@dataclass(frozen=True)
class Suspect:
    """A flagged client. The basis is `updates`, `co-occurrence`, `analyst` or a published method.

    It has an `own_score` if resemblance to the leading suspect raised its score above that.
    """

    client: str
    score: float
    own_score: float | None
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


@dataclass(frozen=True)
class Likeness:
    """One size of this log, and the least and the most of the federations that the p-values were calibrated on."""

    name: str
    size: int
    least: int
    most: int


@dataclass(frozen=True, kw_only=True)
class Incident:
    """What the findings say. Only the verdict `backdoor` comes with rounds or suspects.

    Attributes:
        outcome: The verdict, told apart by who reached it, or else what was done without a sample.
        task: As which the model was read, if it was run.
        named_by_analyst: Which of `rounds` and `clients` are an analyst's decision.
        own_verdict: The last verdict of a method, if one stands beside that decision.
        own_suspects: The clients whose updates that method flagged, likewise.
        is_by_steps: Whether `evidence` is about the steps between global models, rather than a client's updates.
        score_before_ceiling: The highest score, if it was lowered because that client may be a sole source.
        controls: How many of the operator's own errors were investigated for comparison.
        likeness: Empty unless the findings rest on this release's calibration.
        highest_other_score: Among the clients that are not suspects, unless only their attendance was judged.
    """

    verdict: Literal["backdoor", "no-evidence", "inconclusive", "not-investigated"]
    outcome: Outcome
    task: str | None
    named_by_analyst: list[str]
    own_verdict: str | None
    own_suspects: list[str]
    reason: str
    evidence: dict[str, float]
    is_by_steps: bool
    score_before_ceiling: float | None
    controls: int
    likeness: list[Likeness]
    samples: list[Sample]
    attack_rounds: list[int]
    first_attack_at: datetime | None
    last_attack_at: datetime | None
    suspects: list[Suspect]
    highest_other_score: float | None
    repair: Repair | None
    erasure: Erasure | None
    alerts: list[Alert]
    metrics: dict[str, float]
    unjudged: list[Unjudged]
    is_edited: bool


@dataclass(frozen=True, kw_only=True)
class Report:
    """An incident, if one was investigated, and the checks of the log against the manifest."""

    format: str = "flaudit-report"
    version: str = "1.1"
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
    commands: list[str]
    software: dict[str, str]

    @property
    def gaps(self) -> list[Result]:
        """The rules that the log or the manifest contradicts."""
        return [result for result in self.checks if result.status == "gap"]

    @property
    def unknowns(self) -> list[Result]:
        """The rules that could not be decided."""
        return [result for result in self.checks if result.status == "unknown"]
