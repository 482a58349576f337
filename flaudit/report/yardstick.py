"""The calibration that some findings were measured against, if this release holds it."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from flaudit.findings import Findings
from flaudit.findings.schema import ClientFinding, Sample, Step
from flaudit.methods.influence.calibration import MAX_ALPHA, calibration
from flaudit.report.content import Likeness
from flaudit.roundlog import RoundLog
from flaudit.roundlog.attendance import attendance_of
from flaudit.support.records import rounded

RESEMBLANCE = (
    "Resemblance to another suspect can set a score. If a client's updates are like the leading suspect's, its score "
    "can rise as far as that suspect's, even if they are weaker. If they are not, it falls."
)
STANDING = (
    "The calibrated federations are simulated, and are no sample of real ones, so a p-value is a measured rate and no "
    "guarantee for this log. The method and its tests are open to inspection, but have not been peer reviewed."
)
ATTENDANCE = (
    "Without single updates, a client is judged only by how often it took part in the attack rounds, as if attendance "
    "were otherwise random. Each point of such a score makes its attendance ten times rarer by chance."
)


class Yardstick(NamedTuple):
    """The highest score in each ordinary error of the calibration, and the score above which there is a finding."""

    errors: Sequence[float] = ()
    threshold: float | None = None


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


def is_by_attendance(judged: ClientFinding) -> bool:
    """Return whether the default method had only a client's attendance to go by. Such scores have their own scale."""
    return judged.evidence.get("basis") == "co-occurrence"


def score_alone(judged: ClientFinding) -> float | None:
    """Return what a client's own updates score, if resemblance to the leading suspect raised its score above that."""
    return judged.strength if judged.strength < judged.score else None


def score_of_steps(findings: Findings) -> float | None:
    """Return the verdict's score, if that rests on the steps between global models, and so is no client's."""
    score = findings.verdict.evidence.get("strength") if findings.verdict and _is_current(findings) else None
    is_a_clients = any(one.score == score and not is_by_attendance(one) for one in findings.each(ClientFinding))
    return score if isinstance(score, float) and not is_a_clients else None


def score_before_ceiling(findings: Findings) -> float | None:
    """Return what the verdict's factors come to, if its score is lower, as that of a possible sole source is."""
    evidence = findings.verdict.evidence if findings.verdict and _is_current(findings) else {}
    numbers = {name: value for name, value in evidence.items() if isinstance(value, float) and value > 0}
    formula = (calibration().updates if score_of_steps(findings) is None else calibration().steps).formula
    if numbers.get("strength") != formula.ceiling or not numbers.keys() >= formula.exponents.keys():
        return None
    return rounded(math.prod(numbers[name] ** power for name, power in formula.exponents.items()))


def yardstick_of(findings: Findings, kind: Literal["updates", "steps"] = "updates") -> Yardstick:
    """Return what the scores of that kind compare with, which is nothing after another method or release."""
    step = findings.step("attribute")
    alpha = step.params.get("alpha") if step and _is_current(findings) else None
    if not (isinstance(alpha, float) and 0 < alpha <= MAX_ALPHA):
        return Yardstick()
    scale = calibration().updates if kind == "updates" else calibration().steps
    return Yardstick(scale.nulls["clean"], scale.threshold(alpha))


def outdated(findings: Findings) -> list[str]:
    """Return a caution if the default method judged the findings, but under another release's calibration."""
    step = _last_judgement(findings)
    if step is None or step.params.get("method") != "default" or _is_current(findings):
        return []
    return [
        "The verdict, its wording and its scores come from another release of flaudit, with another calibration. "
        "The case should be investigated again before anyone acts on them."
    ]


def _is_current(findings: Findings) -> bool:
    step = _last_judgement(findings)
    return step is not None and step.params.get("calibration") == calibration().version


def _last_judgement(findings: Findings) -> Step | None:
    """The last stage counts, since another method or an analyst may have named the clients."""
    return findings.step("attribute") or findings.step("detect-rounds")
