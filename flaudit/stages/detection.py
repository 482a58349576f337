"""The second stage: was it a backdoor, and in which rounds."""

from itertools import chain

from flaudit.errors import UsageError
from flaudit.findings import Findings
from flaudit.findings.schema import Sample, Similarity, UpdateFinding, Verdict
from flaudit.forensics.judgements import judge_rounds, judge_updates
from flaudit.forensics.verdict import verdict_of
from flaudit.methods import filters
from flaudit.stages.analyst import named_rounds
from flaudit.stages.casefile import CaseFile, open_case
from flaudit.stages.settings import DEFAULT_ALPHA, Detection, Inquiry, Judgement
from flaudit.stages.similarity import ensure_similarity
from flaudit.stages.source import Source

_COMMAND = "detect-rounds"


def detect_rounds(
    source: Source, inquiry: Inquiry = Inquiry(), judgement: Judgement = Judgement(), detection: Detection = Detection()
) -> Findings:
    """Return a judgement of each round and, with the default method, of each update, and a verdict."""
    if judgement.clients is not None:
        raise UsageError("--clients is for attribute, repair and investigate")
    with open_case(source, inquiry) as case:
        ensure_similarity(case)
        _run(case, judgement, detection)
        return case.findings


def ensure_detection(case: CaseFile, judgement: Judgement, detection: Detection = Detection()) -> None:
    """Run the stage, unless the stream already has its results and nothing new bears on them."""
    ensure_similarity(case)
    step, attribution = case.findings.step(_COMMAND), case.findings.step("attribute")
    is_overridden = attribution is not None and attribution.params.get("method") == "analyst"
    if step is None or judgement.rounds is not None:
        _run(case, judgement, detection)
    elif step.params.get("method") == "default" and not is_overridden:
        has_new_data = case.inquiry.reference is not None and not step.params.get("reference")
        if alpha_of(case, judgement) != step.params.get("alpha") or has_new_data:
            _run(case, judgement, Detection())


def alpha_of(case: CaseFile, judgement: Judgement) -> float:
    """Return the false-alarm rate: as given, else as earlier in the stream, else the default."""
    step = case.findings.step(_COMMAND)
    earlier = step.params.get("alpha") if step else None
    return judgement.alpha or (earlier if isinstance(earlier, float) and 0 < earlier < 1 else DEFAULT_ALPHA)


def _run(case: CaseFile, judgement: Judgement, detection: Detection) -> None:
    alpha = alpha_of(case, judgement)
    if judgement.rounds is not None:
        named = named_rounds(case.log, case.released, judgement.rounds)
        case.add(_COMMAND, {"method": "analyst", "alpha": alpha, "rounds": judgement.rounds}, named)
    elif detection.method == "ensemble":
        from flaudit.methods.ensemble import vote_on_rounds  # Deferred: scikit-learn loads slowly.

        chosen = detection.ensemble()
        case.add(_COMMAND, {"method": "ensemble"} | chosen, vote_on_rounds(case.findings.of(Similarity), **chosen))
    elif detection.method in ("faa-dl", "krum"):
        chosen = detection.filter()
        screenings = filters.screen_rounds(case.scan, detection.method, chosen["outliers"])
        unjudged = filters.unscreened(screenings, (one.round for one in case.scan.updates()))
        rounds = filters.judge_rounds(screenings, chosen["contamination"])
        case.add(_COMMAND, {"method": detection.method} | chosen, [*rounds, *unjudged])
    else:
        verdict = default_verdict(case, alpha)
        is_backdoor = verdict.verdict == "backdoor"
        params = {"method": "default", "alpha": alpha, "reference": case.reference_sha256}
        begun = case.findings.then(_COMMAND, params, judge_updates(case.trace, is_backdoor=is_backdoor))
        judged = judge_rounds(case.trace, begun.each(UpdateFinding), is_backdoor=is_backdoor)
        case.findings = begun.extended(chain(judged, [verdict]))


def default_verdict(case: CaseFile, alpha: float) -> Verdict:
    """Return the default method's verdict, sharpened by reference data if there is any."""
    verdict = verdict_of(case.trace, alpha)
    if verdict.verdict != "backdoor" and len({one.label for one in case.findings.of(Sample)}) > 1:
        reason = "The samples get different labels, and can mask each other. One run for each label would settle it."
        verdict = verdict.model_copy(update={"verdict": "inconclusive", "reason": reason})
    if case.reference is None:
        return verdict
    from flaudit.forensics.corroboration import corroborate  # Deferred: it needs torch.

    return corroborate(verdict, case.trace, case.probe, case.reference, alpha)
