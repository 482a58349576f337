"""The calibration that some findings were measured against, if this release holds it."""

from collections.abc import Sequence

from flaudit.findings import Findings
from flaudit.findings.schema import Sample, UpdateFinding
from flaudit.methods.influence.calibration import calibration
from flaudit.report.content import Likeness
from flaudit.roundlog import RoundLog
from flaudit.roundlog.attendance import attendance_of

RESEMBLANCE = (
    "Resemblance to another suspect can set a score. If a client's updates are like the leading suspect's, its score "
    "can rise as far as that suspect's, even if they are weaker."
)
STANDING = (
    "The calibrated federations are simulated, and are no sample of real ones, so a p-value is a measured rate and no "
    "guarantee for this log. The method and its tests are open to inspection, but have not been peer reviewed."
)


def likeness_of(findings: Findings, log: RoundLog) -> list[Likeness]:
    """Return the log's sizes, up to the released model, beside those of the calibrated federations."""
    if not _is_current(findings) or not (samples := findings.of(Sample)):
        return []
    sizes = {
        "clients": len(attendance_of(log, samples[0].released).sent),
        "rounds": samples[0].released - log.checkpoints[0],
        "parameters": log.layout.parameter_count,
    }
    return [Likeness(name, sizes[name], *span) for name, span in calibration().ranges.items() if sizes.get(name)]


def innocent_scores(findings: Findings) -> Sequence[float]:
    """Return the highest client score for each ordinary error of the calibration, if the findings' scores compare."""
    by_updates = any(findings.each(UpdateFinding)) and not any("basis" in one.evidence for one in findings.accused)
    return calibration().updates.nulls["clean"] if by_updates and _is_current(findings) else ()


def threshold_of(findings: Findings) -> float | None:
    """Return the score above which a client is accused, if it compares likewise."""
    threshold = findings.verdict.evidence.get("threshold") if findings.verdict else None
    return threshold if isinstance(threshold, float) and innocent_scores(findings) else None


def _is_current(findings: Findings) -> bool:
    """The last stage counts, since another method or an analyst may have named the clients."""
    step = findings.step("attribute") or findings.step("detect-rounds")
    return step is not None and step.params.get("calibration") == calibration().version
