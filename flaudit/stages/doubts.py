"""What gives reason to doubt a log, as findings, and what that does to a verdict."""

from collections.abc import Iterator

from flaudit.findings import Findings
from flaudit.findings.answers import tested
from flaudit.findings.omissions import omissions_of
from flaudit.findings.schema import Caution, Sample, Skipped, Verdict
from flaudit.roundlog import RoundLog
from flaudit.roundlog.oddities import oddities_of
from flaudit.roundlog.replay import Replayed
from flaudit.roundlog.schema import LOCAL_TENSORS
from flaudit.scan.rows import Scan
from flaudit.scan.sketch import matrices_of


def missing_seal(log: RoundLog) -> Iterator[Skipped]:
    """Yield a record if the log may go on."""
    if not log.sealed:
        yield Skipped(reason="unsealed-log", detail="The log was not sealed; later rounds may be missing.")


def recorded_doubts(log: RoundLog, released: int) -> Iterator[Skipped]:
    """Yield each marked gap, duplicated update and absurd claim up to the released model."""
    for number, record in log.rounds.items():
        if number > released:
            return
        if record.gap:  # Its own words may hold a client's id, which a report may have to withhold.
            yield Skipped(reason="gap", detail="The log marks a gap here; flaudit info says why.", round=number)
        for client, reason, deed in oddities_of(record):
            yield Skipped(reason=reason, detail=f"The client {deed}.", round=number, client=client)


def non_finite_update(number: int, client: str) -> Skipped:
    """Return the record of an update that cannot be measured."""
    detail = "The update is enormous or not finite."
    return Skipped(reason="non-finite-update", detail=detail, round=number, client=client)


def unjudged(scan: Scan) -> Iterator[Skipped]:
    """Yield a record for each update and step that the log holds, or lacks, and that no method can judge."""
    is_odd = ~scan.is_measurable | (scan.rows["norm"] == 0)
    is_odd[[0, *(stretch.row for stretch in scan.stretches)]] = False
    for row, number, _, sender in map(scan.update, is_odd.nonzero()[0].tolist()):
        if not scan.is_measurable[row]:
            yield non_finite_update(number, sender.client)
        else:
            yield Skipped(
                reason="zero-update", detail="The update changes no parameter.", round=number, client=sender.client
            )
    for stretch in scan.stretches[1:]:
        if not scan.is_measurable[stretch.row]:
            detail = "The model before or after this round, or its output, is not finite."
            yield Skipped(reason="non-finite-model", detail=detail, round=stretch.after)
        if not stretch.has_all_updates(scan.log):
            span = f"rounds {stretch.before + 1} to {stretch.after}" if stretch.is_interval else "this round"
            detail = f"Not every update of {span} is stored."
            yield Skipped(reason="missing-updates", detail=detail, round=stretch.after)


def evidence_cautions(
    log: RoundLog, replayed: Replayed, *, has_own_tensors: bool, is_order_doubtful: bool, trusts_scale: bool
) -> Iterator[Caution]:
    """Yield what could not be checked of the updates, and of the model and the sample that they are measured on."""
    if text := replayed.caution:
        yield Caution(text=f"{text[0].upper()}{text[1:]}.", forbids_clearing=bool(replayed.unchecked))
    if is_order_doubtful:
        text = (
            "The order of the tensors in the log's flat vectors is unconfirmed; convert it with --model and --example."
        )
        yield Caution(text=text)
    if not any(matrices_of(log.layout)):
        text = (
            "The log names no weight matrix, so its layers cannot be told apart, and an attack shows less. "
            "If it holds flat vectors, converting them with --model and --example would settle it."
        )
        yield Caution(text=text, forbids_clearing=True)
    if trusts_scale:
        yield Caution(text="The samples' scale was not checked, as --trust-scale asks.")
    if has_own_tensors or LOCAL_TENSORS in log.run.source:
        text = "Some of the model's tensors never reached the server. A site's own values may give other answers."
        yield Caution(text=text, forbids_clearing=True)


def cautioned(verdict: Verdict, findings: Findings) -> Verdict:
    """Return any method's verdict with what it tested and every caution. What was not checked is never cleared."""
    cautions, samples, reason = findings.of(Caution), findings.of(Sample), verdict.reason
    if len({(sample.label, sample.class_name, sample.fault) for sample in samples}) > 1:
        kind = "label" if samples[0].task is None else "wrong answer"
        text = f"The samples get different {kind}s, and can mask each other. One run for each {kind} would settle it."
        cautions.append(Caution(text=text, forbids_clearing=True))
    texts = [*(caution.text for caution in cautions), *(omission.detail for omission in omissions_of(findings))]
    changes: dict[str, object] = {"cautions": tuple(dict.fromkeys([*texts, *(verdict.cautions or ())])) or None}
    if verdict.verdict == "no-evidence" and (bars := [caution for caution in cautions if caution.forbids_clearing]):
        changes["verdict"], reason = "inconclusive", f"Nothing stands out, but that clears nobody. {bars[0].text}"
    return verdict.model_copy(update=changes | {"reason": f"{reason} {tested(samples)}".strip()})
