"""What findings amount to, and what their numbers mean, in the words that the terminal and every report share."""

import hashlib
from typing import Literal

from flaudit.findings import Findings
from flaudit.findings.omissions import unlisted_cautions
from flaudit.findings.schema import Alert, Caution, Erasure, Repair
from flaudit.findings.stream import pieces_of

MAX_ROWS, MAX_NAMES = 25, 12
"""How many rows a table shows, and how many names or runs of rounds a list does."""
Outcome = Literal[
    "backdoor", "damage", "analyst", "no-evidence", "inconclusive", "removal", "leads", "quiet", "not-investigated"
]
HEADLINES: dict[Outcome, str] = {
    "backdoor": "The evidence points to a backdoor",
    "damage": "The evidence points to untargeted damage",
    "analyst": "An analyst has decided that there was an attack",
    "no-evidence": "No evidence of a backdoor",
    "inconclusive": "Inconclusive: a backdoor is neither shown nor ruled out",
    "removal": "An analyst asked to take clients out of the model",
    "leads": "The screen raised alerts: leads, not accusations",
    "quiet": "The screen raised no alert, which does not clear the model",
    "not-investigated": "Routine audit: no backdoor was looked for",
}


def findings_sha256(findings: Findings) -> str:
    """Return the digest of a stream's file."""
    digest = hashlib.sha256()
    for piece in pieces_of(findings):
        digest.update(piece)
    return digest.hexdigest()


def method_of(findings: Findings, command: str) -> str | None:
    """Return the method by which a stage last ran, if it has."""
    step = findings.step(command)
    return str(step.params.get("method", "default")) if step else None


def named_by_analyst(findings: Findings) -> list[str]:
    """Return which of `rounds` and `clients` are an analyst's decision rather than a finding."""
    stages = {"rounds": "detect-rounds", "clients": "attribute"}
    return [what for what, command in stages.items() if method_of(findings, command) == "analyst"]


def outcome_of(findings: Findings) -> Outcome:
    """Return the verdict, told apart by who reached it, or else what was done without a sample."""
    if (verdict := findings.verdict) is not None:
        if verdict.verdict != "backdoor":
            return verdict.verdict
        is_untargeted = verdict.evidence.get("kind") == "untargeted"
        return "analyst" if named_by_analyst(findings) else "damage" if is_untargeted else "backdoor"
    if findings.of(Erasure):
        return "removal"
    if findings.step("screen"):
        return "leads" if findings.of(Alert) else "quiet"
    return "not-investigated"


def cautions_of(findings: Findings) -> list[str]:
    """Return what limits the verdict or, without one, whatever else was done. Omissions are listed apart."""
    return unlisted_cautions(findings) if findings.verdict else [caution.text for caution in findings.each(Caution)]


def group_of(alert: Alert) -> int:
    """Return how many clients an alert's p-value is about."""
    return group if isinstance(group := alert.evidence.get("group"), int) else 1


def lead_of(alert: Alert) -> str:
    """Return an alert's evidence in words, with the client that it resembles and whom its p-value is about."""
    like, group = alert.evidence.get("like"), group_of(alert)
    sentences = [alert.reason, *[f"The closest is {like}."] * bool(like)]
    if group > 1:
        sentences.append(f"The p-value is that of {group:,} clients who stood out together, and not of each.")
    return " ".join(sentences)


def plain_score(score: float) -> str:
    """Return a score with no more digits than it deserves."""
    return f"{score:z,.{int(abs(score) < 100)}f}"


def how_often(p_value: float) -> str:
    """Return a p-value as a frequency, to go before a plural noun."""
    return f"at most 1 in {int(1 / max(p_value, 1e-9)):,}" if p_value <= 0.02 else f"about {p_value:.0%} of"


def as_strong(p_value: object, *, has_controls: bool = False) -> str:
    """Return a sentence on how rare a verdict's case is. With controls, its p-value is the higher of two rates."""
    if not isinstance(p_value, float):
        return ""
    where = "simulations or in the reference data" if has_controls else "simulations"
    return f"In {where}, {how_often(p_value)} ordinary errors gave a case as strong."


def status_of(result: Repair | Erasure, outcome: str) -> str:
    """Return a new model's status. A case in doubt may well need the repair that it does not get."""
    return "not attempted" if result.status == "not-needed" and outcome != "no-evidence" else result.status


def update_scores(detector: str | None, attributor: str | None) -> str:
    """Return what the scores of single updates mean, given the methods of the two stages."""
    meaning = "An update's score says how far it stands out from the others, on another scale than a client's score."
    meaning += " Near 0 is usual." * (detector == "default")
    if attributor in (None, detector):
        return meaning
    chooser = "the analyst" if attributor == "analyst" else f"the method {attributor}"
    return f"{meaning} These scores are those of the method {detector}, whereas {chooser} judged the clients."


def expected_loss(result: Repair | Erasure) -> str:
    """Return a sentence on what a new model is expected to lose, if one was written and that was estimated."""
    match result.evidence.get("expected_loss"):
        case [int() | float() as low, int() | float() as high] if result.sha256:
            return f"Expect its accuracy to change by {-100 * high:+z.1f} to {-100 * low:+z.1f} points, 8 times in 10."
    return ""
