"""The second stage: was it a backdoor, and in which rounds."""

from flaudit.errors import UsageError
from flaudit.findings import Findings
from flaudit.methods.catalogue import DETECTORS, load
from flaudit.methods.influence.calibration import calibration
from flaudit.stages.analyst import named_rounds
from flaudit.stages.casefile import CaseFile, open_case
from flaudit.stages.settings import DEFAULT_ALPHA, Detection, Inquiry, Judgement
from flaudit.stages.similarity import ensure_similarity
from flaudit.stages.source import Source
from flaudit.support.options import refuse_idle

_COMMAND = "detect-rounds"


def detect_rounds(
    source: Source, inquiry: Inquiry = Inquiry(), judgement: Judgement = Judgement(), detection: Detection = Detection()
) -> Findings:
    """Return a judgement of each round and, with the default method, of each update, and a verdict."""
    refuse_idle(inquiry, judgement, detection)
    if judgement.clients is not None:
        raise UsageError("--clients is for attribute, repair and investigate")
    with open_case(source, inquiry) as case:
        ensure_similarity(case)
        _run(case, judgement, detection)
        return case.findings


def ensure_detection(
    case: CaseFile, judgement: Judgement, detection: Detection = Detection(), *, must_be_current: bool = False
) -> None:
    """Run the stage, unless the stream already has its results and nothing new bears on them.

    With `must_be_current`, results of the default method under another calibration do not count.
    """
    ensure_similarity(case)
    step, attribution = case.findings.step(_COMMAND), case.findings.step("attribute")
    is_overridden = attribution is not None and attribution.params.get("method") == "analyst"
    if step is None or judgement.rounds is not None:
        _run(case, judgement, detection)
    elif step.params.get("method") == "default" and not is_overridden:
        has_new_data = case.inquiry.reference is not None and not step.params.get("reference")
        is_outdated = must_be_current and step.params.get("calibration") != calibration().version
        if alpha_of(case, judgement) != step.params.get("alpha") or has_new_data or is_outdated:
            _run(case, judgement, Detection())


def alpha_of(case: CaseFile, judgement: Judgement) -> float:
    """Return the false-alarm rate: as given, else as earlier in the stream, else the default."""
    step = case.findings.step(_COMMAND)
    earlier = step.params.get("alpha") if step else None
    return judgement.alpha or (earlier if isinstance(earlier, float) and 0 < earlier < 1 else DEFAULT_ALPHA)


def default_params(case: CaseFile, judgement: Judgement) -> dict[str, object]:
    """Return all that the default method's results depend on, once the stream is ready for that method."""
    calibration().check_alpha(alpha := alpha_of(case, judgement))
    return {"alpha": alpha, "reference": case.reference_sha256, "calibration": calibration().version}


def _run(case: CaseFile, judgement: Judgement, detection: Detection) -> None:
    if judgement.rounds is not None:
        params = {"method": "analyst", "alpha": alpha_of(case, judgement), "rounds": judgement.rounds}
        case.add(_COMMAND, params, named_rounds(case.log, case.released, judgement.rounds))
        return
    options = params = detection.options()
    if detection.method == "default":
        params = default_params(case, judgement)
        options = {"alpha": params["alpha"]}
        ensure_similarity(case, must_be_current=True)
    case.add(_COMMAND, {"method": detection.method} | params, load(DETECTORS, detection.method)(case, **options))
