"""The second stage: was it a backdoor, and in which rounds."""

from typing import Any

from flaudit.errors import UsageError
from flaudit.findings import Findings
from flaudit.findings.schema import Step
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
    elif not is_overridden and is_outdated(step, case, judgement, must_be_current=must_be_current):
        _run(case, judgement, Detection())


def is_outdated(step: Step, case: CaseFile, judgement: Judgement, *, must_be_current: bool = False) -> bool:
    """Return whether a step of the default method had another alpha, or other clean data, than is now asked for."""
    wanted = _params(case, judgement)
    names = ("alpha", "reference", "calibration") if must_be_current else ("alpha", "reference")
    # The attribution of findings 1.0 does not name its clean data.
    return step.params.get("method") == "default" and any(
        step.params.get(name) != wanted[name] for name in names if name in step.params or step.command == _COMMAND
    )


def default_params(case: CaseFile, judgement: Judgement) -> dict[str, Any]:
    """Return all that the default method's results depend on, or refuse an alpha that it cannot keep."""
    params = _params(case, judgement)
    calibration().check_alpha(params["alpha"])
    return params


def _params(case: CaseFile, judgement: Judgement) -> dict[str, Any]:
    """Each is as given, else as last in the stream, else the default."""
    earlier: dict[str, Any] = {}
    for step in filter(None, map(case.findings.step, (_COMMAND, "attribute"))):
        earlier |= step.params
    alpha = earlier.get("alpha")
    return {
        "alpha": judgement.alpha or (alpha if isinstance(alpha, float) and 0 < alpha < 1 else DEFAULT_ALPHA),
        "reference": case.reference_sha256 or earlier.get("reference"),
        "calibration": calibration().version,
    }


def _run(case: CaseFile, judgement: Judgement, detection: Detection) -> None:
    if judgement.rounds is not None:
        params = {"method": "analyst", "alpha": _params(case, judgement)["alpha"], "rounds": judgement.rounds}
        case.add(_COMMAND, params, named_rounds(case.log, case.released, judgement.rounds))
        return
    options = params = detection.options()
    if detection.method == "default":
        params = default_params(case, judgement)
        options = {"alpha": params["alpha"]}
        ensure_similarity(case, must_be_current=True)
    case.add(_COMMAND, {"method": detection.method} | params, load(DETECTORS, detection.method)(case, **options))
