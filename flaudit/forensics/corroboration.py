"""Sharpening a verdict with the operator's clean data."""

from flaudit.findings.schema import Verdict
from flaudit.forensics.probe import Probe
from flaudit.forensics.reference import ReferenceData, trigger_success
from flaudit.forensics.tracing import Trace
from flaudit.support.records import rounded

_MASTER_KEY, _SMALL_PART, _HARMLESS = 0.85, 0.07, 0.1
"""A trigger is a small share of an input that turns most other inputs to its label."""


def corroborate(verdict: Verdict, trace: Trace, probe: Probe, reference: ReferenceData, alpha: float) -> Verdict:
    """Put the samples' trigger, as located, on the clean inputs, now and just before the suspect changes.

    A case that falls just short becomes a backdoor if the trigger works, and did not before those
    changes. A trigger that works where the log shows nothing makes a clean verdict doubtful.
    """
    now = trigger_success(probe, probe.released.numpy(), reference)
    evidence = verdict.evidence | {"trigger_success": rounded(now)}
    is_trigger = now >= _MASTER_KEY and probe.masks.mean() <= _SMALL_PART
    if verdict.verdict == "backdoor" or not is_trigger:
        return verdict.model_copy(update={"evidence": evidence})
    found = f"A small part of the sample turns {now:.0%} of the clean inputs to this label"
    analysis, log = trace.strongest, trace.scan.log
    if analysis is not None and analysis.reaches(2 * alpha) and analysis.membership.flagged.any():
        first = int(analysis.changes.rounds[analysis.membership.flagged].min())
        before = trigger_success(probe, log.model(log.checkpoint_before(first)), reference)
        if before <= _HARMLESS:
            reason = f"{found}, against {before:.0%} before some unusual pushes toward it."
            evidence["trigger_success_before"] = rounded(before)
            return Verdict(verdict="backdoor", reason=reason, evidence=evidence)
    reason = f"{found}, but the log does not show who taught that. More trapped samples might settle it."
    return Verdict(verdict="inconclusive", reason=reason, evidence=evidence)
