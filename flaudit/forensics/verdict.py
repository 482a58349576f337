"""From the strength of a case, and what could not be judged, to a verdict in plain words."""

from pydantic import JsonValue

from flaudit.findings.schema import Verdict
from flaudit.forensics.calibration import DOUBT_RATE
from flaudit.forensics.changes import MIN_CHANGES, WARM_UP
from flaudit.forensics.tracing import Analysis, Trace
from flaudit.support.records import rounded

_FEW_ROUNDS = 4
_ALREADY_THERE = 1.0  # Log-odds; a freshly initialised model stays below this for any label.
_NEARLY_THERE = -0.5  # The same for a log that starts in the middle of training.
_SMALL_CLIMB = 5.0  # Log-odds; an attack that works leaves a larger rise than this.


def verdict_of(trace: Trace, alpha: float) -> Verdict:
    """Return `backdoor` for a case that at most `alpha` of innocent errors reach, and else any doubt."""
    strongest = trace.strongest
    if strongest is None:
        reason = f"The log holds fewer than {MIN_CHANGES} updates or steps to compare. More rounds would settle it."
        return Verdict(verdict="inconclusive", reason=reason)
    evidence = _evidence(strongest, alpha)
    if strongest.reaches(alpha) and strongest.membership.flagged.any():
        what = "updates" if strongest is trace.updates else "rounds"
        reason = (
            f"Some {what} pushed the sample toward this label in a way that "
            "honest training does not, and the model kept it."
        )
        return Verdict(verdict="backdoor", reason=reason, evidence=evidence)
    if doubt := _doubt(trace, strongest, alpha):
        return Verdict(verdict="inconclusive", reason=doubt, evidence=evidence)
    reason = "Nothing in the log pushed the sample toward this label more than honest training does."
    return Verdict(verdict="no-evidence", reason=reason, evidence=evidence)


def _doubt(trace: Trace, strongest: Analysis, alpha: float) -> str | None:
    if strongest.reaches(DOUBT_RATE) or strongest.has_wild_push:
        return (
            "Some pushes toward this label are unusual, but honest training sometimes gives as much. "
            "More trapped samples (--sample), or an audit of the clients' data, would settle it."
        )
    if len(trace.timeline.rounds) <= _FEW_ROUNDS:
        return "The log has too few rounds to show what honest training looks like. More rounds would settle it."
    if trace.timeline.leads[0] > (_NEARLY_THERE if trace.timeline.rounds[0] else _ALREADY_THERE):
        return (
            f"The first stored model, of round {trace.timeline.rounds[0]}, already leans to this label. "
            "A log of the training before it would settle it."
        )
    is_early = (trace.timeline.leads[trace.timeline.rounds <= WARM_UP] > _ALREADY_THERE).any()
    if trace.blind_stretches and (trace.steps is None or is_early or trace.timeline.climb > _SMALL_CLIMB):
        return (
            "No round stands out, but a slow or early attack could hide in the rounds that have no single updates to "
            "judge. Those updates would settle it."
        )
    return None


def _evidence(analysis: Analysis, alpha: float) -> dict[str, JsonValue]:
    case = analysis.best
    numbers = {
        "strength": case.strength,
        "threshold": analysis.scale.threshold(alpha),
        "alpha": alpha,
        "effect": case.effect,
        "drip": case.drip,
        "force": case.force,
        "departure": case.departure,
        "novelty_z": case.novelty_z,
        "resistance": case.resistance,
    }
    return {name: rounded(value) for name, value in numbers.items()}
