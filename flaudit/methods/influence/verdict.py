"""From the strongest case, and what could not be judged, to a verdict in plain words."""

from collections.abc import Iterator

import numpy as np
from pydantic import JsonValue

from flaudit.findings.schema import Verdict
from flaudit.methods.influence.calibration import calibration
from flaudit.methods.influence.statistic import MIN_CHANGES, has_leap
from flaudit.methods.influence.tracing import Analysis, Trace
from flaudit.support.records import rounded

DOUBT, BLIND_DOUBT = 0.04, 0.5
"""A p-value up to these is never `no-evidence`. The second is for steps, in which a slow attack can hide."""
_MIN_ROUNDS, _MIN_CLIENTS = 4, 3
_SURE = 4.6  # Log-odds: 99%. A pretrained model makes ordinary errors too, but seldom so surely.


def verdict_of(trace: Trace, alpha: float) -> Verdict:
    """Return `backdoor` for a p-value of at most alpha, and else any doubt."""
    strongest = trace.strongest
    if strongest is None:
        reason = f"The log holds fewer than {MIN_CHANGES} updates or steps to compare. More rounds would settle it."
        return Verdict(verdict="inconclusive", reason=reason)
    accuses = strongest.p_values.min() <= alpha
    evidence, cautions = _evidence(trace, strongest, alpha), tuple(_cautions(trace, accuses=accuses))
    if accuses:
        what = "updates" if strongest is trace.updates else "rounds"
        reason = f"Some {what} taught the model this answer in a way that honest training very seldom does."
        return Verdict(verdict="backdoor", reason=reason, evidence=evidence, cautions=cautions or None)
    doubt = next(_doubts(trace, strongest, alpha), None)
    reason = doubt or "Nothing in the log taught the model this answer more than honest training does."
    verdict = "inconclusive" if doubt else "no-evidence"
    return Verdict.model_validate(
        {"verdict": verdict, "reason": reason, "evidence": evidence, "cautions": cautions or None}
    )


def _doubts(trace: Trace, strongest: Analysis, alpha: float) -> Iterator[str]:
    p_value, controls = strongest.calibrated_p_values.min(), strongest.controls
    if p_value <= alpha:
        yield (
            "Some updates stand out, but they stand out as far for ordinary errors in the reference data. "
            "An audit of those clients' data would settle it."
        )
    if trace.updates is not None and trace.updates.unexcused_p_value <= alpha:
        yield (
            "One client pulls toward this answer in most of its rounds. An attacker can do that, but so does the only "
            "source of a topic or of a kind of input. An audit of the data of the client with the highest score would "
            "settle it."
        )
    if min(p_value, (1 + np.sum(controls >= strongest.scores.max())) / (1 + len(controls))) <= DOUBT:
        yield (
            "Some updates taught this answer unusually much, but honest training sometimes does so too. "
            "More trapped samples (--sample), or an audit of the clients' data, would settle it."
        )
    if trace.updates is not None and trace.updates.measured.is_boosted(int(trace.updates.strengths.argmax())):
        yield (
            "The client with the highest score pushed toward this answer in an update several times as long as its "
            "others, but that is too little to accuse it. More trapped samples (--sample) would settle it."
        )
    if (strongest.measured.influence[strongest.measured.is_noise].sum(axis=1) > 0).any():
        yield (
            "Some very long updates pushed toward this answer, but no more than noise of their length would. "
            "More trapped samples (--sample) would settle it, and `flaudit screen` shows who sent noise."
        )
    if has_leap(strongest.measured.log_odds):
        yield (
            "No update stands out, but the model learned this answer far more abruptly than it learns ordinary errors. "
            "That can happen through buffers, which the method cannot trace, or if most clients attack."
        )
    first = trace.scan.stretches[0].after
    if trace.scan.released - first < _MIN_ROUNDS:
        yield "The log has too few rounds to show what honest training looks like. More rounds would settle it."
    if 0 < len(strongest.changes.clients) < _MIN_CLIENTS:
        yield f"With fewer than {_MIN_CLIENTS} clients, there is no majority to show what honest training looks like."
    if _is_known_at_first(trace):
        yield (
            f"The first stored model, of round {first}, already gives this answer. "
            "A log of the training before it would settle it."
        )
    if trace.blind_stretches and (trace.steps is None or trace.steps.calibrated_p_values.min() <= BLIND_DOUBT):
        yield (
            "No round stands out, but a slow or early attack could hide in the rounds that have no single updates to "
            "judge. Those updates would settle it."
        )


def _is_known_at_first(trace: Trace) -> bool:
    return bool(trace.scan.timeline("log_odds")[0] > (0.0 if trace.scan.stretches[0].after else _SURE))


def _cautions(trace: Trace, *, accuses: bool) -> Iterator[str]:
    scan, known = trace.scan, calibration()
    if _is_known_at_first(trace) if accuses else scan.timeline("log_odds")[0] > 0:
        yield "The first stored model already gives this answer, and the log cannot show how that model learned it."
    sizes = {
        "clients": len(trace.all_updates.clients),
        "rounds": scan.released - scan.stretches[0].after,
        "parameters": scan.log.layout.parameter_count,
    }
    unlike = [
        f"{size:,} {name} (they had {low:,} to {high:,})"
        for name, size in sizes.items()
        for low, high in [known.ranges[name]]
        if size and not low / 2 <= size <= 2 * high
    ]
    if unlike:
        yield (
            f"The p-values were calibrated on simulated federations, and this one lies far outside them: it has "
            f"{' and '.join(unlike)}."
        )


def _evidence(trace: Trace, analysis: Analysis, alpha: float) -> dict[str, JsonValue]:
    leader = analysis.strengths.argmax()
    numbers = {
        "strength": analysis.scores[leader],
        "threshold": analysis.scale.threshold(alpha),
        "p_value": analysis.p_values[leader],
        "alpha": alpha,
    } | {name: values[leader] for name, values in analysis.measured.factors.items()}
    evidence: dict[str, JsonValue] = {name: rounded(value) for name, value in numbers.items()}
    kinds = {"updates": trace.updates, "steps": trace.steps}
    if controls := {
        kind: sorted(judged.controls.tolist()) for kind, judged in kinds.items() if judged and judged.controls.size
    }:
        evidence["controls"] = dict(controls)
    return evidence | {"calibration": calibration().version}
