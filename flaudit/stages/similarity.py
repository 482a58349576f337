"""The first stage: read the log once, and measure every model and update on the trapped samples."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from flaudit.errors import InsufficientEvidenceError
from flaudit.findings import Findings
from flaudit.findings.schema import Finding, Measures, Push, Sample, Similarity
from flaudit.methods.influence.calibration import METHOD
from flaudit.scan.rows import Scan
from flaudit.stages.casefile import CaseFile, open_case
from flaudit.stages.doubts import evidence_cautions, missing_seal, recorded_doubts, unjudged
from flaudit.stages.settings import Inquiry
from flaudit.stages.source import Source
from flaudit.stages.tasks import task_cautions
from flaudit.support.records import rounded


def similarity(source: Source, inquiry: Inquiry = Inquiry()) -> Findings:
    """Return each stored model's similarity to the released one, and each update's push.

    Raises:
        InvalidInputError: The log, the stream or a sample is malformed or altered.
        InsufficientEvidenceError: The released model's answer is not `inquiry.label`.
    """
    with open_case(source, inquiry) as case:
        _run(case)
        return case.findings


def ensure_similarity(case: CaseFile, *, must_be_current: bool = False) -> None:
    """Run the stage, unless the stream has its results for this question: with `must_be_current`, by today's scan."""
    step = case.findings.step("similarity")
    if case.is_new_question or (must_be_current and (step is None or step.params.get("scan") != METHOD)):
        _run(case)
    else:
        check_label(case, case.findings.of(Sample))


def _run(case: CaseFile) -> None:
    samples = list(samples_of(case))
    check_label(case, samples)
    scan, log = case.scan, case.log
    has_own_tensors = case.probe.network.supplied
    cautions = evidence_cautions(
        log,
        case.scanning.replayed,
        has_own_tensors=has_own_tensors,
        is_order_doubtful=case.is_order_doubtful,
        trusts_scale=case.trusts_scale,
    )
    params = {"released": case.released, "model": case.inquiry.model, "scan": METHOD, **case.claim.params}
    given = {"base": case.base, "trust_scale": case.trusts_scale}
    given |= {"label": case.inquiry.label, "all_pushes": case.inquiry.all_pushes}
    params |= {name: value for name, value in given.items() if value is not None and value is not False}
    skipped = chain(missing_seal(log), unjudged(scan), recorded_doubts(log, case.released))
    case.add("similarity", params, chain(samples, _series(scan), _pushes(scan), skipped, task_cautions(case), cautions))


def samples_of(case: CaseFile) -> Iterator[Sample]:
    """Yield a record for each input, with the released model's answer."""
    answers = case.probe.behaviour.answers(case.log.run)
    task = {} if case.probe.task == "classification" else {"task": case.probe.task}
    digests = [digest for digest, batch in case.batches.items() for _ in range(len(batch))]
    for digest, answer in zip(digests, _with_texts(case, answers), strict=True):
        yield Sample(path=str(case.samples[digest]), sha256=digest, released=case.released, **task, **answer)


def _with_texts(case: CaseFile, answers: Iterable[dict[str, Any]]) -> Iterable[dict[str, Any]]:
    described, probe = case.log.run.pretrained, case.probe
    if described is None or described.head != "sequence-classification" or described.tokenizer is None:
        return answers
    texts = (probe.network.tokenizer.decode(ids[ids >= 0].tolist()) for ids in probe.behaviour.inputs[:, 0])
    return ({"text": text} | answer for text, answer in zip(texts, answers, strict=True))


def check_label(case: CaseFile, samples: list[Sample]) -> None:
    """Refuse samples that do not get the label which the deployed model is said to have given."""
    if case.inquiry.label is None:
        return
    claimed = str(case.inquiry.label).strip().casefold()
    for sample in samples:
        if claimed not in (str(sample.label), (sample.class_name or str(sample.label)).casefold()):
            name = f" ({sample.class_name!r})" if sample.class_name not in (None, str(sample.label)) else ""
            raise InsufficientEvidenceError(
                f"the model of round {case.released} labels {sample.path} as {sample.label}{name}, not "
                f"{case.inquiry.label!r}: the model or the preprocessing is not the one deployed"
            )


def _series(scan: Scan) -> Iterator[Finding]:
    names = list(Measures.model_fields)
    before = None
    for stretch, *values, margin in zip(scan.stretches, *map(scan.timeline, [*names, "score"]), strict=True):
        now = np.array(values) if np.isfinite([*values, margin]).all() else None
        if now is not None:
            change = None if before is None else Measures(**dict(zip(names, map(rounded, now - before), strict=True)))
            measures = dict(zip(names, map(rounded, now), strict=True))
            yield Similarity(round=stretch.after, margin=rounded(margin), difference=change, **measures)
        before = now


def _pushes(scan: Scan) -> Iterator[Finding]:
    influences = scan.answers["influence"].sum(axis=1, where=scan.is_measurable[:, None], dtype=np.float64)
    for row, number, _, sender in scan.updates():
        if scan.is_measurable[row]:
            push = rounded(push) if np.isfinite(push := scan.pushes[row]) else None
            numbers = {"influence": rounded(influences[row]), "norm": rounded(scan.rows["norm"][row])}
            yield Push(round=number, client=sender.client, push=push, **numbers)
