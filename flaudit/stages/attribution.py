"""The third stage: who attacked."""

from dataclasses import replace
from typing import Any

from flaudit.findings import Findings
from flaudit.methods.catalogue import ATTRIBUTORS, FOLLOWS, load
from flaudit.stages.analyst import named_clients
from flaudit.stages.casefile import CaseFile, open_case
from flaudit.stages.detection import default_params, ensure_detection, is_outdated
from flaudit.stages.settings import Attribution, Detection, Inquiry, Judgement
from flaudit.stages.source import Source
from flaudit.support.options import refuse_idle

_COMMAND = "attribute"


def attribute(
    source: Source,
    inquiry: Inquiry = Inquiry(),
    judgement: Judgement = Judgement(),
    attribution: Attribution = Attribution(),
) -> Findings:
    """Return a judgement of each client. If rounds were not yet judged, the same authors' method does that."""
    refuse_idle(inquiry, judgement, attribution)
    with open_case(source, inquiry) as case:
        _run(case, judgement, attribution)
        return case.findings


def ensure_attribution(case: CaseFile, judgement: Judgement, attribution: Attribution = Attribution()) -> None:
    """Run the stage, unless the stream already has its results and the analyst overrides nothing."""
    ensure_detection(case, judgement, _detection_for(attribution))
    step = case.findings.step(_COMMAND)
    if step is None or judgement.clients is not None or is_outdated(step, case, judgement):
        _run(case, replace(judgement, rounds=None), attribution)


def _detection_for(attribution: Attribution) -> Detection:
    detector: Any = FOLLOWS.get(attribution.method, "default")
    return Detection(method=detector, outliers=attribution.outliers)


def _run(case: CaseFile, judgement: Judgement, attribution: Attribution) -> None:
    is_default = attribution.method == "default" and judgement.clients is None
    ensure_detection(case, judgement, _detection_for(attribution), must_be_current=is_default)
    if judgement.clients is not None:
        named = named_clients(case, judgement.clients, set(case.findings.flagged_rounds))
        case.add(_COMMAND, {"method": "analyst", "clients": judgement.clients}, named)
        return
    params = default_params(case, judgement) if is_default else attribution.options()
    options = {"alpha": params["alpha"]} if is_default else params
    case.add(_COMMAND, {"method": attribution.method} | params, load(ATTRIBUTORS, attribution.method)(case, **options))
